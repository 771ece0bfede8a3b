"""A GroupNorm module and the activation module after it: whether they can run as one, and how."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as hook_tables

from torch_normops import functional
from torch_normops._constants import constant_when_compiled


def is_switched(module: object) -> bool:
    return hasattr(type(module), "_normops_original")


def runs_ours(module: Any) -> bool:
    """A switched module stands down if its original class is given another ``forward``."""
    cls = type(module)
    return is_switched(module) and cls._normops_original.forward is cls._normops_replaced


@constant_when_compiled
def has_its_own_forward(cls: type[nn.Module]) -> bool:
    """False if the class's ``forward`` has been replaced, with ``wraps`` or without."""
    return getattr(cls.forward, "__globals__", {}).get("__name__") == cls.__module__


def activation_name(module: Any) -> str | None:
    """What ``group_norm`` calls the activation that the module computes, if it has it."""
    name = _activation_of_its_class(module)
    return name if name is not None and has_its_own_forward(type(module)) else None


def _activation_of_its_class(module: Any) -> str | None:
    cls = type(module)
    if cls is nn.SiLU:
        return "silu"
    if cls is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    if cls.__module__ == "transformers.activations":
        if cls.__name__ == "SiLUActivation":
            return "silu"
        if cls.__name__ == "GELUActivation" and getattr(module, "act", None) is F.gelu:
            return "gelu"
    return None


def obstacle(norm: nn.Module, activation: nn.Module) -> str | None:
    """Fusing calls neither module, so nothing may depend on those calls."""
    if _is_watched(norm):
        return "it has hooks"
    if type(norm).forward is not type(norm)._normops_forward:  # type: ignore[attr-defined]
        return "it was given another forward after it was switched"
    if _is_watched(activation):
        return "its activation has hooks"
    if (
        hook_tables._global_forward_pre_hooks
        or hook_tables._global_forward_hooks
        or hook_tables._global_backward_pre_hooks
        or hook_tables._global_backward_hooks
    ):
        return "there are global module hooks"
    return None


def can_fuse(norm: Any, activation: Any) -> bool:
    return (
        isinstance(norm, nn.GroupNorm)
        and runs_ours(norm)
        and activation_name(activation) is not None
        and obstacle(norm, activation) is None
    )


def normalize(norm: nn.GroupNorm, input: Tensor, activation: nn.Module | None = None) -> Tensor:
    name = activation_name(activation) or "none"
    return functional.group_norm(
        input, norm.num_groups, norm.weight, norm.bias, norm.eps, activation=name
    )


def _is_watched(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__  # how diffusers and accelerate attach their hooks
        or type(module).__call__ is not nn.Module.__call__
        or type(module)._call_impl is not nn.Module._call_impl
    )
