"""The selection operators in ATen ops, which sort every row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops._philox import WORD_MASK, philox


def topk_formula(
    input: Tensor, k: int, dim: Sequence[int] = (-1,), largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    # A sort that descends puts NaN first.
    order = (input if largest else -input).argsort(stable=True, dim=dim[0], descending=True)
    indices = order.narrow(dim[0], 0, k).contiguous() if input.dim() else order
    return input.gather(dim[0], indices).contiguous(), indices


class _Ranked:
    """Rows from their highest logit down, and which of those the filters keep."""

    def __init__(self, rows: Tensor, numbers: Sequence[float], by_row: Sequence[Any]) -> None:
        self.temperature, top_k, top_p, min_p = (
            rows.new_full([1], number, dtype=torch.float64)
            if values is None
            else values.double().unsqueeze(-1)
            for number, values in zip(numbers, by_row, strict=True)
        )
        x, self.order = rows.detach().double().sort(stable=True, dim=-1, descending=True)
        self.is_greedy, self.is_drawable = self.temperature == 0, x[..., :1].isfinite()
        places = torch.arange(x.size(-1), device=x.device)
        # Ties stay or go with the first of them.
        firsts = (places * (x != x.roll(1, -1))).cummax(-1).values
        gaps = (x / 2 - x[..., :1] / 2) * (2 / self.temperature.masked_fill(self.is_greedy, 1))
        in_top_k = (firsts < top_k) | (top_k == 0)
        masses = gaps.exp() * in_top_k
        sums = masses.cumsum(-1)
        above = (sums - masses).gather(-1, firsts)
        in_top_p = (above < top_p * sums[..., -1:]) | (firsts == 0) | (top_p == 1)
        kept = in_top_k & in_top_p & (gaps >= min_p.log())
        self.kept = torch.where(self.is_greedy, places == 0, kept) | ~self.is_drawable
        self.masses = masses * self.kept


def filter_logits_formula(
    logits: Tensor,
    dim: Sequence[int] = (-1,),
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    *by_row: Tensor | None,
) -> Tensor:
    rows = logits.movedim(dim[0], -1)
    ranked = _Ranked(rows, (temperature, top_k, top_p, min_p), (*by_row, *[None] * 4)[:4])
    kept = torch.zeros_like(ranked.kept).scatter(-1, ranked.order, ranked.kept)
    wide = torch.promote_types(rows.dtype, torch.float32)
    scaled = rows.to(wide) / ranked.temperature.masked_fill(ranked.is_greedy, 1).to(wide)
    return scaled.masked_fill(~kept, -math.inf).movedim(-1, dim[0]).contiguous()


def sample_formula(
    logits: Tensor,
    seeds: Tensor,
    step: int = 0,
    dim: Sequence[int] = (-1,),
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    *by_row: Tensor | None,
) -> Tensor:
    numbers = temperature, top_k, top_p, min_p
    ranked = _Ranked(logits.movedim(dim[0], -1), numbers, (*by_row, *[None] * 4)[:4])
    torch._assert_async(ranked.is_drawable.all(), "a row of logits cannot be drawn from")
    zero = torch.zeros_like(seeds)
    low, high, _, _ = philox(
        seeds, [zero + step % (WORD_MASK + 1), zero + step // (WORD_MASK + 1), zero, zero]
    )
    # Cut to 53 bits, which cannot round up to 1.
    fraction = (high * 2**21 + (low >> 11)).double().unsqueeze(-1) / 2**53
    sums = ranked.masses.cumsum(-1)
    place = (sums <= fraction * sums[..., -1:]).sum(-1, keepdim=True)
    return ranked.order.gather(-1, place).squeeze(-1).contiguous()
