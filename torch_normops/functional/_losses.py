"""What the functions of logits share in taking their arguments and giving a loss."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torch_normops._constants import constant_when_compiled
from torch_normops._dims import integer
from torch_normops._fill import is_dtensor
from torch_normops._layout import surely
from torch_normops._logits import Loss
from torch_normops._recording import is_recorded


def check_scale(function: str, temperature: Any, softcap: Any, ignore_index: Any) -> None:
    """An operator would take a tensor for a number, and drop its gradient."""
    for name, value in (
        ("temperature", temperature),
        ("softcap", 1 if softcap is None else softcap),
    ):
        if not isinstance(value, (float, int, Real)):
            raise TypeError(f"{function}: {name} must be a number, but got {value!r}")
        if not 1e-12 <= float(value) <= 1e12:
            raise RuntimeError(f"{function}: {name} must be from 1e-12 to 1e12, but got {value}")
    integer(function, "ignore_index", ignore_index)


def as_classes(function: str, target: Tensor) -> Tensor:
    if not isinstance(target, Tensor):
        raise TypeError(f"{function}: target must be a Tensor, but got {type(target).__name__}")
    return target.long() if target.dtype == torch.uint8 else target


def on_mesh_of(logits: Tensor, tensor: Any) -> Any:
    """Beside a DTensor, a plain target or class weight is replicated, as in ``loss_parallel()``."""
    if is_dtensor(logits) and isinstance(tensor, Tensor) and not is_dtensor(tensor):
        return type(logits).from_local(tensor, logits.device_mesh)
    return tensor


def checked_reduction(function: str, reduction: str, smoothing: float) -> str:
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"{function}: label_smoothing must be from 0 to 1, but got {smoothing}")
    known = "none", "mean", "sum"
    return reduction if reduction in known else known[torch.nn._reduction.get_enum(reduction)]


def check_class_weights(function: str, loss: Loss) -> None:
    weight = loss.weight
    if weight is None:
        return
    if not isinstance(weight, Tensor):
        raise TypeError(f"{function}: weight must be a Tensor, but got {type(weight).__name__}")
    if (
        weight.dim() != 1
        or surely(weight.size(0) != loss.classes)
        or not weight.is_floating_point()
    ):
        raise RuntimeError(
            f"{function}: weight must be floating, with one value for each of the {loss.classes} "
            f"classes, but is {weight.dtype} of shape {list(weight.shape)}"
        )
    if is_recorded(weight):
        raise RuntimeError(f"{function}: weight has no derivative, and so must not require one")


@constant_when_compiled  # torch 2.11 cannot trace it
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return _has_autocast(device) and torch.is_autocast_enabled(device)


def in_loss_dtype(loss: Tensor, logits: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Under autocast, PyTorch's losses are in float32."""
    if loss.dtype == logits.dtype or dtype == torch.float32 or is_autocast(logits):
        return loss
    return loss.to(logits.dtype)
