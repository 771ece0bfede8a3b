"""Softmax and log-softmax of split lines."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._dtensor.split.normalizer import merge_normalizers
from torch_normops._library import ops
from torch_normops._ops._results import like, widened


def _softmax(lines: SplitLines, input: Tensor, dtype: torch.dtype | None, **_: Any) -> Tensor:
    logits = input.to(dtype or input.dtype)
    (peaks,) = lines.ranks.gathered(*lines.fold(ops.amax, logits, [-math.inf]))
    powers = (logits - widened(peaks).amax(-1)).exp_()
    return like(input, powers.div_(*lines.sums(powers)), dtype)


def _log_softmax(
    lines: SplitLines, input: Tensor, axes: list[int], dtype: torch.dtype | None
) -> Tensor:
    """That of this rank's part, plus the logarithm of the part's share of the probability."""
    logits = input.to(dtype or input.dtype)
    own = ops.log_softmax(logits, axes, torch.promote_types(logits.dtype, torch.float32))
    (peak,), (at_peak,) = (lines.fold(ops.amax, each, [-math.inf]) for each in (logits, own))
    is_masked = peak == -math.inf  # alone, such a part gives NaN
    share = merge_normalizers(lines.ranks, peak, -at_peak.masked_fill(is_masked, 0)).log_share
    return like(input, own.masked_fill_(is_masked, -math.inf).add_(share.to(own.dtype)), dtype)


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
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "_softmax_backward": _backward,
    "_log_softmax_backward": _log_backward,
}
