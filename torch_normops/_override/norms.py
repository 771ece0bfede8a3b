"""The switches for ``F.layer_norm``, ``F.rms_norm`` and ``F.instance_norm``.

ATen composes the last two of other operators, and hands the first one's backward kernel statistics
that may have been rounded to 16 bits. So the drop-ins take these calls, but only plain eager ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops import functional
from torch_normops._dims import is_several
from torch_normops._library import direct
from torch_normops._override.bodies import PythonFunction, may_save_other_tensors

_LAYER_NORM, _RMS_NORM, _INSTANCE_NORM = map(
    PythonFunction, ("layer_norm", "rms_norm", "instance_norm")
)


def install_switches() -> None:
    _LAYER_NORM.give_body(_layer_norm_body, _layer_norm)
    _RMS_NORM.give_body(_rms_norm_body, _rms_norm)
    _INSTANCE_NORM.give_body(_instance_norm_body, _instance_norm)


def _layer_norm_body(input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
    return _layer_norm(input, normalized_shape, weight, bias, eps)


def _rms_norm_body(input: Any, normalized_shape: Any, weight: Any, eps: Any) -> Any:
    return _rms_norm(input, normalized_shape, weight, eps)


def _instance_norm_body(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    use_input_stats: Any,
    momentum: Any,
    eps: Any,
) -> Any:
    return _instance_norm(
        input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


def _layer_norm(input: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    is_ours = may_save_other_tensors() and _suits(input, shape, eps, weight, bias)
    return (functional.layer_norm if is_ours else _LAYER_NORM.stock)(
        input, shape, weight, bias, eps
    )


def _rms_norm(input: Tensor, shape: Any, weight: Any, eps: Any) -> Tensor:
    is_ours = may_save_other_tensors() and _suits(input, shape, 1.0 if eps is None else eps, weight)
    return (functional.rms_norm if is_ours else _RMS_NORM.stock)(input, shape, weight, eps)


def _instance_norm(input: Tensor, *rest: Any) -> Tensor:
    mean, variance, weight, bias, use_input_stats, momentum, eps = rest
    if not (
        may_save_other_tensors()
        and direct.is_plain(input)
        and _suits(input, input.shape[1:2], eps, mean, variance, weight, bias)
        and (type(use_input_stats), type(momentum)) == (bool, float)
    ):
        return _INSTANCE_NORM.stock(input, *rest)
    # PyTorch's result is contiguous, and its backward pass has a copy of the weight.
    weight = weight if weight is None else weight.clone()
    return functional.instance_norm(input.contiguous(), mean, variance, weight, *rest[3:])


def _suits(input: Tensor, shape: Sequence[int], eps: object, *others: Any) -> bool:
    """PyTorch gets whatever it would refuse though the drop-ins take it, or treats specially."""
    tensors = [tensor for tensor in others if tensor is not None]
    if not all(map(direct.is_plain, [input, *tensors])) or input.numel() == 0:
        return False
    dtypes = {tensor.dtype for tensor in tensors}
    return (
        isinstance(eps, float)
        and eps > 0
        and is_several(shape)
        and all(type(size) is int for size in shape)
        and all(tensor.shape == tuple(shape) for tensor in tensors)
        and (dtypes <= {input.dtype} or (dtypes == {torch.float32} and input.itemsize == 2))
    )
