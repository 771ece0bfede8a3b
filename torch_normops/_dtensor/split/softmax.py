"""Softmax of split lines: that of each rank's part, times the part's share of the probability."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._library import ops
from torch_normops._ops._results import like, widened


def log_share(lines: SplitLines, peak: Tensor, log_sum: Tensor) -> Tensor:
    """Of the line's sum of exponentials, for a rank whose own is ``exp(peak + log_sum)``.

    The two are apart, since a large peak would take the other's digits.
    """
    peak, log_sum = peak.double(), log_sum.double().masked_fill(peak == -math.inf, 0)
    peaks, log_sums = lines.gathered(peak, log_sum)
    top = peaks.amax(-1)
    masses = (peaks - top[..., None]) + log_sums
    # Taken from the largest share's logarithm, a share of nearly 1 keeps its distance from that.
    return ((peak - top) + log_sum - masses.amax(-1)) + ops.log_softmax(masses, [-1]).amax(-1)


def _forward(
    logarithmic: bool,
    lines: SplitLines,
    input: Tensor,
    axes: list[int],
    dtype: torch.dtype | None,
) -> Tensor:
    logits = input.to(dtype or input.dtype)
    wide = torch.promote_types(logits.dtype, torch.float32)
    own = (ops.log_softmax if logarithmic else ops.softmax)(logits, axes, wide)
    (peak,), (at_peak,) = (lines.fold(ops.amax, each, [-math.inf]) for each in (logits, own))
    share = log_share(lines, peak, -at_peak if logarithmic else -at_peak.double().log())
    # A part that is all -inf has given NaN.
    own.masked_fill_(peak == -math.inf, -math.inf if logarithmic else 0)
    output = own.add_(share.to(wide)) if logarithmic else own.mul_(share.exp().to(wide))
    return like(input, output, dtype)


def _backward(
    lines: SplitLines, grad_output: Tensor, output: Tensor, input_dtype: torch.dtype, **_: Any
) -> Tensor:
    y = widened(output)
    if output.dtype.itemsize == 2:  # rounded, the probabilities no longer add up to 1
        dot, total = lines.sums(y * grad_output, y)
        dot = dot / total.masked_fill(total == 0, 1)
    else:
        (dot,) = lines.sums(y * grad_output)
    return like(output, (grad_output - dot).mul_(y), input_dtype)


def _log_backward(
    lines: SplitLines, grad_output: Tensor, output: Tensor, input_dtype: torch.dtype, **_: Any
) -> Tensor:
    (total,) = lines.sums(widened(grad_output))
    return like(output, widened(output).exp().mul_(-total).add_(grad_output), input_dtype)


SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    "softmax": partial(_forward, False),
    "log_softmax": partial(_forward, True),
    "_softmax_backward": _backward,
    "_log_softmax_backward": _log_backward,
}
