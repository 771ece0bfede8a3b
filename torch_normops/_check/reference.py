"""Differentiable float64 formulas for the kernels' own tests, written out apart from ``_ops``.

An op needs none here if its description's formula, given float64 input, will do.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_normops._activations import activate
from torch_normops._dims import moved_last
from torch_normops._moments import Moments
from torch_normops._philox import WORD_MASK, philox


def by_channel(values: Tensor, input: Tensor) -> Tensor:
    """Lines [C] or [N, C] values up with an [N, C, *] input."""
    return values.double().reshape(*values.shape, *[1] * (input.dim() - 2))


def by_group(statistic: Tensor, input: Tensor) -> Tensor:
    """Lines an [N, groups] statistic up with an [N, C, *] input."""
    return by_channel(statistic.repeat_interleave(input.size(1) // statistic.size(1), 1), input)


def _standardized(rows: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and variance. Where the plain formula is safe, it takes a third of the time."""
    mean = rows.mean(-1)
    centered = rows - mean[..., None]
    variance = centered.square().mean(-1)
    if ((variance > 1e-100) & (variance < 1e100) & (mean.square() < 1e12 * variance)).all():
        return centered / (variance[..., None] + eps).sqrt(), mean, variance
    moments = Moments(rows)
    return moments.standardized(eps), *moments.mean_and_variance()


def group_norm(
    input: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "none",
    weight_offset: float = 0.0,
    negative_slope: float = 0.01,
) -> tuple[Tensor, Tensor, Tensor]:
    x = input.double()
    z, mean, variance = _standardized(x.unflatten(1, (groups, -1)).flatten(2), eps)
    z = z.reshape(x.shape)
    z = z if weight is None else z * (by_channel(weight, x) + weight_offset)
    z = z if bias is None else z + by_channel(bias, x)
    return activate(z, activation, negative_slope), mean, variance


def _shifted(input: Tensor, dims: Sequence[int]) -> Tensor:
    return input.double() - input.detach().double().amax(tuple(dims), keepdim=True)


def softmax(input: Tensor, dims: Sequence[int]) -> Tensor:
    powers = _shifted(input, dims).exp()
    return powers / powers.sum(tuple(dims), keepdim=True)


def log_softmax(input: Tensor, dims: Sequence[int]) -> Tensor:
    shifted = _shifted(input, dims)
    return shifted - shifted.exp().sum(tuple(dims), keepdim=True).log()


def extreme(input: Tensor, dims: Sequence[int], end: str) -> tuple[Tensor, Tensor]:
    """The first NaN or else the first "min" or "max" over ascending dims, and its index."""
    rows = moved_last(input.double(), list(dims)).flatten(-len(dims))
    best = rows.amin(-1, keepdim=True) if end == "min" else rows.amax(-1, keepdim=True)
    positions = torch.arange(rows.size(-1), device=rows.device)
    wins = (rows == best) | rows.isnan()
    indices = torch.where(wins, positions, rows.size(-1)).amin(-1, keepdim=True)
    return rows.gather(-1, indices).squeeze(-1), indices.squeeze(-1)


def _candidates(words: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Box-Muller, with each function taken in float64 and rounded to ``dtype``."""
    if dtype == torch.float64:
        pairs = zip(words[::2], words[1::2], strict=True)
        fractions = [(((high % 2**20) << 32) + low).double() / 2**52 for high, low in pairs]
    else:
        fractions = [(word % 2**23).double() / 2**23 for word in words]
    values = []
    for u, turn in zip(fractions[::2], fractions[1::2], strict=True):
        radius = (-2 * u.to(dtype).clamp_min(1e-7).double().log().to(dtype)).sqrt()
        angle = (2 * math.pi * turn).to(dtype).double()
        values += [angle.sin().to(dtype) * radius, angle.cos().to(dtype) * radius]
    return torch.stack(values, 1)


def truncated_normal(count: int, key: int, counter: int, dtype: torch.dtype) -> Tensor:
    """The start of the float32 or float64 stream for a 128-bit counter."""
    size = 2 if dtype == torch.float64 else 4
    groups = torch.full((math.ceil(count / size), size), math.nan, dtype=dtype)
    unfilled, step = torch.arange(len(groups)), 0
    while len(unfilled):
        words, carry = [], unfilled * 64 * size + step
        for shift in range(0, 128, 32):
            total = carry + ((counter >> shift) & WORD_MASK)
            words.append(total & WORD_MASK)
            carry = total >> 32
        drawn = _candidates(philox(key, words), dtype)
        pool = torch.cat([groups[unfilled], drawn.masked_fill(drawn.abs() >= 2, math.nan)], 1)
        groups[unfilled] = pool.gather(1, pool.isnan().argsort(dim=1, stable=True))[:, :size]
        unfilled, step = unfilled[groups[unfilled, -1].isnan()], step + 1
    return groups.flatten()[:count]
