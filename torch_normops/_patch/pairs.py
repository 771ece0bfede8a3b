"""A norm and the activation module after it: whether they can run as one, and how."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torch_normops._constants import constant_when_compiled, never_compiled_alone
from torch_normops._patch import library_hooks, observers
from torch_normops._patch.layers import Activation, Norm
from torch_normops._patch.switch import switch_of
from torch_normops._wrappers import is_pytorchs, is_wrapped

Fusion = tuple[Norm, Activation]
_NORM_NAME = re.compile("[Nn]orm|RMS|Rms")


@constant_when_compiled
def is_named_as_a_norm(cls: type) -> bool:
    return issubclass(cls, nn.Module) and any(_NORM_NAME.search(b.__name__) for b in cls.__mro__)


def is_pair(norm: Any, activation: Any) -> bool:
    """By their classes alone, so that both passes of a checkpoint get the same answer."""
    return _activation_of_its_class(activation) is not None and is_named_as_a_norm(type(norm))


def may_be_in_a_pair(module: Any) -> bool:
    return _activation_of_its_class(module) is not None or is_named_as_a_norm(type(module))


def activation_of(module: Any) -> Activation | None:
    """What the module computes, if our norms have it."""
    name = _activation_of_its_class(module)
    if name is None or not observers.has_its_own_forward(type(module)):
        return None
    return Activation(name, module.negative_slope) if name == "leaky_relu" else Activation(name)


def _activation_of_its_class(module: Any) -> str | None:
    cls = type(module)
    if cls is nn.SiLU:
        return "silu"
    if cls is nn.ReLU:
        return "relu"
    if cls is nn.LeakyReLU:
        return "leaky_relu"
    if cls is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    if cls.__module__ == "transformers.activations":
        if cls.__name__ == "SiLUActivation":
            return "silu"
        if cls.__name__ == "GELUActivation" and is_pytorchs(module.act, "gelu"):
            return "gelu"
    return None


def obstacle(norm: nn.Module, activation: nn.Module, name: str) -> str | None:
    """Fusing calls neither module, so nothing may depend on those calls."""
    if observers.has_hooks(norm) or (
        library_hooks.has_wrapped_forward(norm) and not library_hooks.offloading_hooks(norm)
    ):
        return "it has hooks"
    if observers.is_watched(activation):
        return "its activation has hooks"
    if observers.are_all_modules_watched():
        return "there are global module hooks"
    function = name.removesuffix("_tanh")
    return f"F.{function} has been wrapped" if is_wrapped(function) else None


def fusion(norm: nn.Module, activation: Any) -> Fusion | None:
    """How the two can run as one right now, if they can."""
    kind, switch = activation_of(activation), switch_of(norm)
    if kind is None or switch is None or not switch.is_on:
        return None
    replacement = switch.replacement
    if not isinstance(replacement, Norm) or type(norm).forward is not switch.class_forward:
        return None
    if replacement.why_outdated(norm) or obstacle(norm, activation, kind.name):
        return None
    return replacement, kind


@never_compiled_alone
def run_fused(norm: nn.Module, input: Tensor, fusion: Fusion, followers: Sequence[Any]) -> Tensor:
    """``followers`` are the modules that take the result, one after the other."""
    replacement, activation = fusion
    hooks = library_hooks.offloading_hooks(norm)
    for hook in hooks:
        (input,), _ = hook.pre_forward(norm, input)
    output = replacement.run(norm, input, activation, followers)
    for hook in reversed(hooks):
        output = hook.post_forward(norm, output)
    return output
