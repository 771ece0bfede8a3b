"""Which modules can be switched, and the ``forward`` that each kind gets."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm

from torch_normops import functional
from torch_normops._fallback import note_fallback
from torch_normops._journal import Journal
from torch_normops._patch import blocks, library_hooks, observers, pairs, probe, traits
from torch_normops._patch.layers import NORMS, Norm, why_wrapped
from torch_normops._patch.switch import Switch
from torch_normops._wrappers import is_wrapped

Replacement = Callable[..., Any]
_CALLER = 7  # how many frames up from a drop-in its warnings belong


def _softmax(self: nn.Softmax, _: Journal, input: Tensor) -> Tensor:
    return functional.softmax(input, self.dim, _stacklevel=_CALLER)


def _log_softmax(self: nn.LogSoftmax, _: Journal, input: Tensor) -> Tensor:
    return functional.log_softmax(input, self.dim, _stacklevel=_CALLER)


def _sequential(self: nn.Sequential, journal: Journal, input: Any) -> Any:
    layers: list[Any] = list(self)
    position = 0
    while position < len(layers):
        layer, fusion = layers[position], None
        if position + 1 < len(layers) and pairs.is_pair(layer, layers[position + 1]):
            fusion = journal.decide(pairs.fusion, layer, layers[position + 1])
        if fusion is not None:
            input = pairs.run_fused(layer, input, fusion, layers[position + 2 :])
            position += 2
        else:
            input = layer(input)
            position += 1
    return input


_LAYERS: dict[type[nn.Module], Replacement] = {
    **NORMS,
    nn.Softmax: _softmax,
    nn.LogSoftmax: _log_softmax,
}
_SOFTMAXES = {nn.Softmax: "softmax", nn.LogSoftmax: "log_softmax"}


def for_class(cls: type[nn.Module]) -> Replacement | None:
    """For one of PyTorch's layers, or for a parent. None unless its ``forward`` is one we know."""
    if issubclass(cls, nn.Sequential) and _has_forward_of(cls, nn.Sequential):
        return _sequential
    if issubclass(cls, tuple(_LAYERS)):
        return _for_pytorchs_layer(cls)
    return blocks.for_class(cls)


def for_layer(module: nn.Module) -> Replacement | str | None:
    """Or the reason that it is left. None for a module that is neither a norm nor a softmax."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        name = module.original_name
        is_layer = name.endswith(("Softmax", "Norm", "Norm1d", "Norm2d", "Norm3d"))
        return "it is compiled with TorchScript" if is_layer else None
    if not isinstance(module, tuple(_LAYERS)) and not _may_be_a_norm(module):
        return None
    if cls.__module__ == "torch_normops.nn":
        return "it is a torch_normops.nn module already"
    if not library_hooks.is_replaceable(module):
        return "it has a forward bound on the instance"
    if replacement := _for_pytorchs_layer(cls):
        functions = replacement.functions if isinstance(replacement, Norm) else (softmax_of(cls),)
        return why_wrapped(functions) or replacement
    if isinstance(module, (nn.GroupNorm, _InstanceNorm, *_SOFTMAXES)):
        return f"it has an unknown forward, that of {cls.__name__}"
    is_pytorchs = str(getattr(cls.forward, "__module__", "")).startswith("torch.")
    if is_pytorchs and not isinstance(module, tuple(_LAYERS)):
        return "there is no kernel for it"
    return probe.recognize(cls, *traits.describe(module))


def for_parent(parent: nn.Module) -> Replacement | str:
    """Or the reason that it cannot fuse."""
    if not library_hooks.is_replaceable(parent):
        return "its parent has a forward bound on the instance"
    unknown = f"its parent has an unknown forward, that of {type(parent).__name__}"
    replacement = for_class(type(parent))
    is_unread = isinstance(parent, nn.Sequential) and replacement is not _sequential
    return unknown if replacement is None or is_unread else replacement


def softmax_of(cls: type[nn.Module]) -> str | None:
    """The name of the function in ``torch.nn.functional`` that a softmax layer calls."""
    return next((name for layer, name in _SOFTMAXES.items() if issubclass(cls, layer)), None)


def runs_ours(module: nn.Module, switch: Switch, softmax: str | None) -> bool:
    """A switched module stands down for a call that someone else has a part in."""
    if not switch.is_on:
        return False
    cls, replacement, reason = type(module), switch.replacement, None
    if cls.forward is not switch.class_forward and not (
        isinstance(replacement, blocks.Block) and replacement.serves(cls.forward)
    ):
        reason = "a forward that has been replaced"
    elif observers.are_functions_watched():
        reason = observers.WATCHED_FUNCTIONS
    elif isinstance(replacement, Norm):
        reason = replacement.why_outdated(module)
    elif softmax is not None and is_wrapped(softmax):
        reason = f"a wrapped F.{softmax}"
    if reason is not None and (softmax is not None or isinstance(replacement, Norm)):
        note_fallback(cls.__name__, reason)
    return reason is None


def neighbours(parent: nn.Module) -> list[tuple[Any, Any]]:
    """The norms among the children, each with the activation that is meant to take its output."""
    if isinstance(parent, nn.Sequential):
        return [pair for pair in itertools.pairwise(parent) if pairs.is_pair(*pair)]
    children = list(parent.children())
    activation = next(filter(pairs.activation_of, children), None)
    # Reading a source is slow, so first whether there can be any.
    has_both = any(pairs.is_pair(child, activation) for child in children)
    return blocks.neighbours(parent) if has_both else []


def _may_be_a_norm(module: nn.Module) -> bool:
    """Not if it only holds other modules, as AdaLN does, or is a parametrization of a weight."""
    return (
        pairs.is_named_as_a_norm(type(module))
        and (bool(module._parameters) or not module._modules.keys() - {"parametrizations"})
        and type(module).__module__ != "torch.nn.utils.parametrizations"
    )


def _for_pytorchs_layer(cls: type[nn.Module]) -> Replacement | None:
    base = next((base for base in _LAYERS if issubclass(cls, base)), None)
    if base is None or not _has_forward_of(cls, base):
        return None
    steps = ("_apply_instance_norm", "_handle_no_batch_input")
    has_own_steps = any(getattr(cls, s, None) is not getattr(base, s, None) for s in steps)
    return None if has_own_steps else _LAYERS[base]


def _has_forward_of(cls: type[nn.Module], base: type[nn.Module]) -> bool:
    return cls.forward is base.forward and observers.has_its_own_forward(base)
