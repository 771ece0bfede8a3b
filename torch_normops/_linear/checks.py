"""The linear operators' argument checks, in the words that the compiled operators use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops._fallback import KERNEL_DTYPES
from torch_normops._linear.head import Head

_GRADS = "grad_log_prob", "grad_logsumexp", "grad_entropy", "grad_total"


def check_call(op: str, head: Head, grads: Sequence[Any], has_data: bool) -> None:
    def require(holds: object, problem: str, error: type[Exception] = RuntimeError) -> None:
        if not holds:
            raise error(f"normops::{op}: {problem}")

    for name in ("input", "linear_weight", "target"):
        require(getattr(head, name) is not None, f"{name} must be a tensor, but got None")
    input, matrix = head.input, head.linear_weight
    require(
        input.dtype in KERNEL_DTYPES,
        f"input must be float32, float64, float16 or bfloat16, but got {input.dtype}",
        NotImplementedError,
    )
    if not (input.dim() == matrix.dim() == 2 and input.size(1) == matrix.size(1)):
        require(
            False,
            "input and linear_weight must be [positions, width] and [classes, width], "
            f"but have shapes {list(input.shape)} and {list(matrix.shape)}",
        )
    for name, value in (("temperature", head.temperature), ("softcap", head.softcap)):
        is_in_range = value is None or 1e-12 <= value <= 1e12
        require(is_in_range, f"{name} must be from 1e-12 to 1e12, but got {value}")
    require(head.total or head.weight is None, "weight must be None without a total")
    require(head.entropy or grads[2] is None, "grad_entropy must be None without an entropy")

    positions, classes, same = input.shape[:1], matrix.shape[:1], [input.dtype]
    expected: dict[str, tuple[Any, Sequence[int], Sequence[torch.dtype]]] = {
        "input": (input, input.shape, same),
        "linear_weight": (matrix, matrix.shape, same),
        "linear_bias": (head.linear_bias, classes, same),
        "target": (head.target, positions, [torch.int64]),
        "weight": (head.weight, classes, KERNEL_DTYPES),
        **{name: (grad, positions, [head.wide]) for name, grad in zip(_GRADS, grads, strict=True)},
    }
    for name, (tensor, shape, dtypes) in expected.items():
        if tensor is not None:
            problem = _problem_with(tensor, shape, dtypes, input.device, has_data)
            require(problem is None, f"{name} {problem}")


def _problem_with(
    tensor: Tensor,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    has_data: bool,
) -> str | None:
    if tensor.shape != shape:
        return f"must have shape {list(shape)}, but got {list(tensor.shape)}"
    if tensor.dtype not in dtypes:
        return f"must be {' or '.join(map(str, dtypes))}, but got {tensor.dtype}"
    if tensor.device != device:
        return f"must be on the same device as input ({device}), but is on {tensor.device}"
    if has_data and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
        return "has an empty storage. Was it freed?"
    return None
