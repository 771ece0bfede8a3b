"""The variance and the standard deviation of split lines."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from torch_normops._dtensor.split.deviations import Deviations
from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._ops._results import like


def _correcting_factor(count: int, correction: float) -> float:
    return count / (count - correction) if count > correction else math.inf


def _forward(
    root: bool, lines: SplitLines, input: Tensor, correction: float, keepdim: bool, **_: Any
) -> list[Tensor]:
    line = Deviations(lines, input, centered=True)
    factor = _correcting_factor(lines.count, correction)
    spread = (line.mean_square * factor).sqrt() / line.scale if root else line.variance(factor)
    return [lines.as_result(each.to(input.dtype), keepdim) for each in (spread, line.mean)]


def _backward(
    lines: SplitLines,
    grad_spread: Tensor,
    grad_mean: Tensor | None,
    input: Tensor,
    correction: float,
    root: bool,
    **_: Any,
) -> Tensor:
    line = Deviations(lines, input, centered=True)
    factor, shape = _correcting_factor(lines.count, correction), lines.shape_of(input)
    slope = grad_spread.reshape(shape).double() / lines.count
    if root:  # where the standard deviation is 0, so is its gradient
        inverse = (1 / line.mean_square.sqrt()).masked_fill(line.mean_square == 0, 0)
        grad = line.values.mul_(line.narrowed(slope * inverse * factor**0.5))
    else:
        grad = line.values.mul_(line.narrowed(slope * (2 * factor))).div_(line.narrowed(line.scale))
    if grad_mean is not None:
        grad.add_(line.narrowed(grad_mean.reshape(shape)) / lines.count)
    return like(input, grad)


SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    "var_mean": partial(_forward, False),
    "std_mean": partial(_forward, True),
    "_var_mean_backward": _backward,
}
