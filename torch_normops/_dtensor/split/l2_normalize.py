"""L2 normalization of split lines."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_normops._dtensor.split.deviations import Deviations
from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._ops._results import like


def _measured(lines: SplitLines, input: Tensor, eps: float) -> tuple[Deviations, Tensor, Tensor]:
    """With the scaled divisor, and whether that is the norm."""
    line = Deviations(lines, input, centered=False, floor=eps)
    norm = (line.mean_square * lines.count).sqrt()
    divisor = norm.maximum(line.scale * eps)
    is_floored = (norm < divisor) | (norm == 0)
    return line, divisor.masked_fill(line.narrowed(divisor) == 0, math.inf), ~is_floored


def _forward(lines: SplitLines, input: Tensor, eps: float, **_: Any) -> Tensor:
    line, divisor, _is_norm = _measured(lines, input, eps)
    return like(input, line.values.div_(line.narrowed(divisor)))


def _backward(
    lines: SplitLines, grad_output: Tensor, input: Tensor, eps: float, **_: Any
) -> Tensor:
    line, divisor, is_norm = _measured(lines, input, eps)
    unit = line.values.div_(line.narrowed(divisor))
    (projection,) = lines.sums(unit * grad_output)
    grad = unit.mul_(-projection.where(is_norm, 0)).add_(grad_output)
    return like(input, line.divide_(grad, divisor))


SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    "l2_normalize": _forward,
    "_l2_normalize_backward": _backward,
}
