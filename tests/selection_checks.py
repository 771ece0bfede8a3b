"""Holds the selection operators to a float64 sort."""

import math

import torch
from checks import assert_same_bits
from support import ops

from torch_normops._philox import philox


def check_topk(x, k, dim=-1, largest=True):
    values, indices = ops.topk(x, k, [dim], largest)
    keys = (x.double() * (1 if largest else -1)).masked_fill(x.isnan(), math.nan)
    order = keys.argsort(stable=True, dim=dim, descending=True)
    assert torch.equal(indices, order.narrow(dim, 0, k))
    assert_same_bits(values, x.gather(dim, indices))
    assert values.is_contiguous()
    assert indices.is_contiguous()


def is_drawable(x):
    return x.amax(-1).isfinite()


def kept_in(row, temperature, top_k, top_p, min_p):
    """Of one float64 row, by the definitions."""
    if temperature == 0:
        return torch.arange(len(row)) == row.argmax()
    kept = row > -math.inf
    if 0 < top_k < len(row):
        kept &= row >= row.sort(descending=True).values[top_k - 1]
    gaps = (row / 2 - row.max() / 2) * (2 / temperature)
    if top_p < 1:
        _, level = row.unique(return_inverse=True)
        p = gaps.masked_fill(~kept, -math.inf).softmax(0)
        masses = row.new_zeros(int(level.max()) + 1).index_add(0, level, p)
        larger = masses.flip(0).cumsum(0).flip(0) - masses
        kept &= (larger[level] < top_p) | (row == row.max())
    return kept & (gaps >= (math.log(min_p) if min_p else -math.inf))


def check_filter(x, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Returns what was kept. A token at the very edge of top_p or min_p may go either way."""
    y = ops.filter_logits(x, [-1], temperature, top_k, top_p, min_p)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scaled, kept = wide / wide.new_full([1], temperature or 1), y != -math.inf
    assert_same_bits(y, scaled.where(kept | ~is_drawable(x).unsqueeze(-1), -math.inf))
    slack = 1e-12 if x.dtype == torch.float64 else 1e-6
    rows = (t[is_drawable(x)] for t in (x.double(), kept, scaled == -math.inf))
    for row, ours, overflows in zip(*rows, strict=True):
        least, most = (
            kept_in(row, temperature, top_k, top_p + (top_p < 1) * s, min_p * (1 - s))
            for s in (-slack, slack)
        )
        assert (ours | overflows)[least].all()
        assert most[ours].all()
    return kept


def check_sample(x, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, step=3):
    """Each token must be where its row's noise points, among those that the filters keep."""
    x = x if is_drawable(x).all() else x[is_drawable(x)]
    options = [-1], temperature, top_k, top_p, min_p
    seeds = torch.randint(-(2**63), 2**63 - 1, x.shape[:-1])
    tokens = ops.sample(x, seeds, step, *options).unsqueeze(-1)
    if temperature == 0:
        assert torch.equal(tokens, x.double().argmax(-1, keepdim=True))
        return
    wide = x.double()
    gaps = (wide / 2 - wide.amax(-1, keepdim=True) / 2) * (2 / temperature)
    filtered = ops.filter_logits(x, *options)
    overflows = (wide / temperature).to(filtered.dtype) == -math.inf
    if overflows[wide > -math.inf].any():  # the filtered logits then hide what was kept
        return
    p = gaps.masked_fill(filtered == -math.inf, -math.inf).softmax(-1)
    drawn, share = wide.gather(-1, tokens), p.gather(-1, tokens).squeeze(-1)
    is_earlier = (wide > drawn) | ((wide == drawn) & (torch.arange(x.size(-1)) < tokens))
    zero = torch.zeros_like(seeds)
    low, high, _, _ = philox(seeds, [zero + step, zero, zero, zero])
    past_start = (high.double() + low.double() / 2**32) / 2**32 - (p * is_earlier).sum(-1)
    assert (share > 0).all()
    assert ((past_start > -1e-6) & (past_start < share + 1e-6)).all()


def check_selection(x, k):
    check_topk(x, k)
    check_filter(x, 0.7, k, 0.9)
    check_sample(x, 1.3, 0, 0.8, 0.01)
