"""The logits operators in ATen ops, and the loss that is made from their results."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_normops._dims import as_rows, ascending
from torch_normops._layout import surely


class LineResults(NamedTuple):
    """Those of ``normops::log_probs``. Any of the first four that was not asked for is None."""

    log_prob: Any
    logsumexp: Any
    entropy: Any
    total: Any
    maximum: Any = None
    log_sum: Any = None


def log_probs_formula(
    logits: Tensor,
    target: Tensor | None,
    dim: Sequence[int] | None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    total: bool = False,
    weight: Tensor | None = None,
) -> tuple[Any, ...]:
    """With the operator's edge cases, in its gradient too."""
    rows = as_rows(logits, ascending("log_probs", dim, logits.dim()))
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if target is not None:
        is_ignored = target == ignore_index
        rows = rows.masked_fill(is_ignored.unsqueeze(-1), 0)
    is_masked = rows == -math.inf
    # With one more masked class, a line of none has a maximum too.
    maximum = torch.nn.functional.pad(rows.detach(), (0, 1), value=-math.inf).amax(-1)
    is_empty = maximum == -math.inf

    def capped(x: Tensor) -> Tensor:
        return x if softcap is None else (x / softcap).tanh() * softcap

    top = capped(maximum).masked_fill(is_empty, -math.inf)
    shift = top.masked_fill(top.isinf(), 0).unsqueeze(-1)
    gaps = (capped(rows.masked_fill(is_masked, 0)) - shift) / temperature
    gaps = gaps.masked_fill(is_masked, -math.inf)
    # Less the maxima's own terms of 1, which would swamp the others.
    is_maximum = (gaps == 0).to(gaps.dtype)
    rest = (gaps.exp() - is_maximum).sum(-1) + (is_maximum.sum(-1) - 1)
    log_sum = rest.masked_fill(is_empty, 0).log1p()
    log_p = gaps - log_sum.unsqueeze(-1)
    undefined = top * 0  # NaN where the largest logit is infinite

    picked = spread = summed = None
    if target is not None:
        index = target.masked_fill(is_ignored, 0).unsqueeze(-1)
        picked = log_p.gather(-1, index).squeeze(-1) + undefined
    if entropy:
        spread = -(log_p.exp() * log_p.clamp_min(-1e4)).sum(-1)
    if total:
        summed = (log_p if weight is None else log_p * weight.to(log_p.dtype)).sum(-1) + undefined
    results = picked, top / temperature + log_sum, spread, summed, maximum, log_sum.detach()
    if target is not None:
        results = tuple(r if r is None else r.masked_fill(is_ignored, 0) for r in results)  # type: ignore[assignment]
    return tuple(r if r is None else r.contiguous() for r in results)


def linear_log_probs_formula(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor, *options: Any
) -> tuple[Any, ...]:
    """It builds the whole logits."""
    logits = torch.nn.functional.linear(input, linear_weight, linear_bias)
    return log_probs_formula(logits, target, [1], *options)[:4]


class Loss(NamedTuple):
    """How cross-entropy weighs each position's results."""

    target: Tensor
    classes: int
    weight: Tensor | None
    ignore_index: int
    smoothing: float
    reduction: str

    @property
    def _smoothing_per_class(self) -> float:
        return 0.0 if surely(self.classes == 0) else self.smoothing / self.classes

    def shares(self, dtype: torch.dtype) -> Tensor:
        """The weight of each position's target, and 0 where it is ignored."""
        is_ignored = self.target == self.ignore_index
        if self.weight is None:
            return (~is_ignored).to(dtype)
        # A target out of range is left for the kernel to refuse.
        shares = self.weight.to(dtype)[self.target.clamp(0, self.classes - 1)]
        return shares.masked_fill(is_ignored, 0)

    def of(self, log_prob: Tensor, total: Tensor | None) -> Tensor:
        shares = None if self.weight is None else self.shares(log_prob.dtype)
        gain = log_prob if shares is None else log_prob * shares
        if total is not None:
            gain = gain * (1 - self.smoothing) + total * self._smoothing_per_class
        if self.reduction == "none":
            return 0 - gain  # and not a negative zero
        if self.reduction == "sum":
            return -gain.sum()
        count = (self.target != self.ignore_index).sum() if shares is None else shares.sum()
        return -gain.sum() / count

    def slopes(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The derivatives of a mean or a sum by ``log_prob`` and ``total``."""
        shares = self.shares(dtype)
        unit = -1 / shares.sum() if self.reduction == "mean" else shares.new_full((), -1)
        of_total = (unit * self._smoothing_per_class).expand_as(shares)
        return shares * (unit * (1 - self.smoothing)), of_total if self.smoothing else None
