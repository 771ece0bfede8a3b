"""The switches for ``F.layer_norm``, ``F.rms_norm`` and ``F.instance_norm``.

ATen composes the last two of other operators, and hands the first one's backward kernel statistics
that may have been rounded to 16 bits. So the drop-ins take these calls, but only plain eager ones.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from torch_normops import _checkpoints, functional
from torch_normops._constants import never_compiled_alone
from torch_normops._dims import is_several
from torch_normops._journal import Journal
from torch_normops._library import direct
from torch_normops._override.bodies import PythonFunction

_LAYER_NORM, _RMS_NORM, _INSTANCE_NORM = map(
    PythonFunction, ("layer_norm", "rms_norm", "instance_norm")
)

# The two routes save other tensors, so a checkpoint's recomputation must take the same one.
_journal = Journal()
# A checkpoint in which the switches came has earlier calls that are not in the journal.
_unrecorded: weakref.WeakSet[object] = weakref.WeakSet()


def install_switches() -> None:
    if (checkpoint := _checkpoints.current_pass()[0]) is not None:
        _unrecorded.add(checkpoint)
    _LAYER_NORM.give_body(_layer_norm_body, _layer_norm)
    _RMS_NORM.give_body(_rms_norm_body, _rms_norm)
    _INSTANCE_NORM.give_body(_instance_norm_body, _instance_norm)


@never_compiled_alone
def _layer_norm_body(
    input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: Any, *, _switch: Any
) -> Any:
    return _switch(input, normalized_shape, weight, bias, eps)


@never_compiled_alone
def _rms_norm_body(
    input: Any, normalized_shape: Any, weight: Any, eps: Any, *, _switch: Any
) -> Any:
    return _switch(input, normalized_shape, weight, eps)


@never_compiled_alone
def _instance_norm_body(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    use_input_stats: Any,
    momentum: Any,
    eps: Any,
    *,
    _switch: Any,
) -> Any:
    return _switch(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _layer_norm(input: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    norm = functional.layer_norm if _is_ours(input, shape, eps, weight, bias) else _LAYER_NORM.stock
    return norm(input, shape, weight, bias, eps)


def _rms_norm(input: Tensor, shape: Any, weight: Any, eps: Any) -> Tensor:
    is_ours = _is_ours(input, shape, 0.0 if eps is None else eps, weight)
    return (functional.rms_norm if is_ours else _RMS_NORM.stock)(input, shape, weight, eps)


def _instance_norm(input: Tensor, *rest: Any) -> Tensor:
    if _is_ours(input, None, rest[-1], *rest[:4]):
        return functional.instance_norm(input.contiguous(), *rest)  # as PyTorch's result is
    return _INSTANCE_NORM.stock(input, *rest)


def _is_ours(input: Tensor, shape: Sequence[int] | None, eps: object, *others: Any) -> bool:
    """``shape`` is that of the other tensors, or None if they have a value for each channel."""
    if torch.compiler.is_compiling():
        return False
    if not _checkpoints.has_saved_tensor_hooks():
        return direct.is_overridden() and _suits(input, shape, eps, others)
    if has_torch_function((input, *others)):  # which sees the call first, and may come back with it
        return False
    return bool(_journal.decide(_choose, input, shape, eps, others))


def _choose(*call: Any) -> bool:
    is_recorded = _checkpoints.current_pass()[0] not in _unrecorded
    return is_recorded and direct.is_overridden() and _suits(*call)


def _suits(input: Tensor, shape: Sequence[int] | None, eps: object, others: Sequence[Any]) -> bool:
    """PyTorch gets whatever it would refuse though the drop-ins take it, or treats specially."""
    tensors = [tensor for tensor in others if tensor is not None]
    if not all(map(direct.is_plain, [input, *tensors])) or input.numel() == 0:
        return False
    shape = input.shape[1:2] if shape is None else shape
    dtypes = {tensor.dtype for tensor in tensors}
    return (
        isinstance(eps, (int, float))
        and eps == eps
        and is_several(shape)
        and all(tensor.shape == tuple(shape) for tensor in tensors)
        and (dtypes <= {input.dtype} or (dtypes == {torch.float32} and input.itemsize == 2))
    )
