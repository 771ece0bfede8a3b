"""Holds the logits operator, forward and backward, to its float64 formula."""

import math

import torch
from checks import ascending, assert_within
from support import ops

from torch_normops._check import accuracy


def targets_for(x, dim, ignored_share=0.2):
    shape = [size for d, size in enumerate(x.shape) if d != dim % x.dim()]
    targets = torch.randint(x.size(dim), shape)
    return targets.masked_fill(torch.rand(shape) < ignored_share, -100)


def exact_results(rows, target, temperature, softcap, weight):
    """Of float64 rows: the four results, and each one's derivatives by them."""
    is_masked = rows == -math.inf
    z, slope = rows, torch.ones_like(rows)
    if softcap:
        z = ((rows / softcap).tanh() * softcap).masked_fill(is_masked, -math.inf)
        slope = (rows / softcap).cosh().pow(-2)
    top = z.amax(-1, keepdim=True)
    log_p = ((z / 2 - top / 2) * (2 / temperature)).log_softmax(-1)
    p = log_p.exp().masked_fill(is_masked, 0)
    finite_log_p = log_p.clamp_min(-1e4).masked_fill(is_masked, 0)
    entropy = -(p * finite_log_p).sum(-1, keepdim=True)
    logsumexp = top / temperature - log_p.amax(-1, keepdim=True).nan_to_num(0)
    index = target.clamp_min(0).unsqueeze(-1)
    one_hot = torch.zeros_like(p).scatter(-1, index, 1)
    results = log_p.gather(-1, index), logsumexp, entropy, (log_p * weight).sum(-1, keepdim=True)
    slopes = one_hot - p, p, -p * (finite_log_p + entropy), weight - p * weight.sum()
    is_ignored = (target == -100).unsqueeze(-1)
    return (
        [result.masked_fill(is_ignored, 0).squeeze(-1) for result in results],
        [(s * slope / temperature).masked_fill(is_ignored | is_masked, 0) for s in slopes],
    )


def check_log_probs(x, dim, temperature=1.0, softcap=None, total=False, weighted=False):
    target = targets_for(x, dim)
    weight = torch.rand(x.size(dim)) + 0.5 if total and weighted else None
    leaf = x.detach().requires_grad_()
    options = temperature, softcap, -100, True, total, weight
    results = ops.log_probs(leaf, target, [dim], *options)[: 4 if total else 3]
    wide = results[0].dtype
    grads = [torch.randn_like(result) for result in results]
    (dx,) = torch.autograd.grad(results, leaf, grads)
    assert (wide, dx.dtype) == (torch.promote_types(x.dtype, torch.float32), x.dtype)

    weight = torch.ones(x.size(dim)).double() if weight is None else weight.double()
    rows = x.double().movedim(dim, -1)
    exact, slopes = exact_results(rows, target, temperature, softcap, weight)
    # log_softmax's bound holds for each term of the last two, and logsumexp's for its larger one.
    floors = 0, math.log(x.size(dim)), 0, weight.sum() / 10
    for result, wanted, floor in zip(results, exact, floors, strict=False):
        assert_within(result, wanted, accuracy.log_softmax_bound(wanted.abs() + floor, wide))

    exact_dx = sum(s * g.double().unsqueeze(-1) for s, g in zip(slopes, grads, strict=False))
    reaches = 1, 1, 1 + exact[2].nan_to_num(0), weight.sum()
    term = sum(g.double().abs() * reach for g, reach in zip(grads, reaches, strict=False))
    bound = accuracy.gradient_bound(term.unsqueeze(-1) / temperature, x.dtype)
    is_defined = ~rows.eq(math.inf).any(-1, keepdim=True) | bool(softcap)
    ours = dx.movedim(dim, -1)
    assert_within(ours.where(is_defined, 0), exact_dx.where(is_defined, 0), bound)
    assert (ours.isnan().any(-1, keepdim=True) | is_defined | (target == -100)[..., None]).all()
    return dx


def check_logsumexp(x, dims):
    leaf, axes = x.detach().requires_grad_(), ascending(dims, x)
    result = ops.log_probs(leaf, None, dims)[1]
    grad = torch.randn_like(result)
    (dx,) = torch.autograd.grad(result, leaf, grad)
    wide = x.double()
    exact = wide.logsumexp(axes, keepdim=True)
    floor = math.log(x.numel() / exact.numel())
    assert_within(
        result.view_as(exact), exact, accuracy.log_softmax_bound(exact.abs() + floor, result.dtype)
    )
    gaps = wide - wide.amax(axes, keepdim=True)
    p = (gaps - gaps.logsumexp(axes, keepdim=True)).exp().masked_fill(wide == -math.inf, 0)
    grad, is_defined = grad.double().view_as(exact), exact != math.inf
    bound = accuracy.gradient_bound(grad.abs(), x.dtype)
    assert_within(dx.where(is_defined, 0), (p * grad).where(is_defined, 0), bound)


def check_both_kinds_of_log_probs(x, dims):
    """Without and with the options that take the general kernel."""
    if len(dims) > 1:
        return check_logsumexp(x, dims)
    check_log_probs(x, dims[0], 0.7)
    return check_log_probs(x, dims[0], 1.0, 2.0, total=True, weighted=True)
