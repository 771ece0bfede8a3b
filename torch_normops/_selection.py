"""The selection operators in ATen ops, which sort every row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops._philox import WORD_MASK, philox


def _descending(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """With every NaN first. On CUDA, PyTorch would put a negative one last."""
    return x.detach().masked_fill(x.isnan(), math.nan).sort(stable=True, dim=dim, descending=True)


def topk_formula(
    input: Tensor, k: int, dim: Sequence[int] = (-1,), largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    order = _descending(input if largest else -input, dim[0])[1]
    indices = order.narrow(dim[0], 0, k).contiguous() if input.dim() else order
    return input.gather(dim[0], indices).contiguous(), indices


def _filtered(
    rows: Tensor, numbers: Sequence[float], by_row: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """Which logits stay, and each row's divisor."""
    temperature, top_k, top_p, min_p = (
        rows.new_full([1], number, dtype=torch.float64)
        if values is None
        else values.double().unsqueeze(-1)
        for number, values in zip(numbers, (*by_row, *[None] * 4), strict=False)
    )
    x, places = rows.detach().double(), torch.arange(rows.size(-1), device=rows.device)
    is_greedy, falling = temperature == 0, x.sort(-1, descending=True).values
    divisor = temperature.masked_fill(is_greedy, 1)
    gaps = _gaps(falling, divisor)

    def last_where(is_kept: Tensor) -> Tensor:
        return falling.masked_fill(~is_kept & (places > 0), math.inf).amin(-1, keepdim=True)

    in_top_k = falling >= last_where((places < top_k) | (top_k == 0))
    masses = gaps.exp() * in_top_k
    in_top_p = (masses.cumsum(-1) - masses < top_p * masses.sum(-1, keepdim=True)) | (top_p == 1)
    kept = x >= last_where(in_top_k & in_top_p & (gaps >= min_p.log()))
    kept = (kept & ~is_greedy) | (is_greedy & (places == x.argmax(-1, keepdim=True)))
    return kept | ~_is_drawable(x), divisor


def _gaps(falling: Tensor, divisor: Tensor) -> Tensor:
    return (falling / 2 - falling[..., :1] / 2) * (2 / divisor)


def _is_drawable(x: Tensor) -> Tensor:
    return (x < math.inf).all(-1, keepdim=True) & (x > -math.inf).any(-1, keepdim=True)


def filter_logits_formula(
    logits: Tensor,
    dim: Sequence[int] = (-1,),
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    *by_row: Tensor | None,
) -> Tensor:
    rows = logits if dim[0] == -1 else logits.movedim(dim[0], -1)
    kept, divisor = _filtered(rows, (temperature, top_k, top_p, min_p), by_row)
    wide = torch.promote_types(rows.dtype, torch.float32)
    result = (rows.to(wide) / divisor.to(wide)).masked_fill(~kept, -math.inf)
    return (result if dim[0] == -1 else result.movedim(-1, dim[0])).contiguous()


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
    x = logits.detach().movedim(dim[0], -1).double()
    kept, divisor = _filtered(x, (temperature, top_k, top_p, min_p), by_row)
    torch._assert_async(_is_drawable(x).all(), "a row of logits cannot be drawn from")
    falling, order = _descending(x.masked_fill(~kept, -math.inf), -1)
    zero = torch.zeros_like(seeds)
    low, high, _, _ = philox(
        seeds, [zero + step % (WORD_MASK + 1), zero + step // (WORD_MASK + 1), zero, zero]
    )
    # Cut to 53 bits, which cannot round up to 1.
    fraction = (high * 2**21 + (low >> 11)).double().unsqueeze(-1) / 2**53
    sums = _gaps(falling, divisor).exp().cumsum(-1)
    place = (sums <= fraction * sums[..., -1:]).sum(-1, keepdim=True)
    return order.gather(-1, place).squeeze(-1).contiguous()
