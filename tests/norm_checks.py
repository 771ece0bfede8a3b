"""Holds LayerNorm and RMSNorm, forward and backward, to their float64 formulas."""

import torch
from checks import (
    ascending,
    assert_gradients_within,
    assert_same_bits,
    assert_within,
    away_from_the_kink,
    bound_of_sum,
    statistics_dtype,
)
from support import ops

from torch_normops._activations import activate
from torch_normops._check import accuracy

NAMES = ["layer_norm", "rms_norm"]


def standardized(x, dims, centered, eps):
    """Also the deviation, and the mean's size in units of that. x is float64."""
    origin = x.mean(dims, keepdim=True).nan_to_num(0, 0, 0) if centered else x.new_zeros(())
    values = x - origin
    values = values - values.mean(dims, keepdim=True) if centered else values
    deviation = (values.square().mean(dims, keepdim=True) + eps).sqrt()
    return values / deviation, deviation, origin.abs() / deviation


def check_layer_norm(
    name,
    x,
    dims,
    weight=None,
    bias=None,
    eps=1e-5,
    activation="none",
    weight_offset=0.0,
    negative_slope=0.01,
    *,
    residual=None,
    grad=None,
    patterned=False,
):
    """Returns the output and the gradients. `patterned` is as in check_group_norm."""
    grad = torch.randn(x.shape).to(x.dtype) if grad is None else grad
    leaves = [t if t is None else t.detach().requires_grad_() for t in (x, residual, weight, bias)]
    options = dims, *leaves[2:], eps, activation, weight_offset, negative_slope
    if residual is None:
        results, total = [getattr(ops, name)(leaves[0], *options)], x
    else:
        results, total = getattr(ops, "add_" + name)(*leaves[:2], *options), x + residual
        assert_same_bits(results[1], total)
    y, wanted = results[0].detach(), [leaf for leaf in leaves if leaf is not None]
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    if x.numel() == 0:
        grads = torch.autograd.grad(results[0], wanted, grad)
        assert not any(each.any() for each in grads)
        return y, *grads

    axes, centered, compute = ascending(dims, x), name == "layer_norm", statistics_dtype(x)
    h, deviation, offset = standardized(total.double(), axes, centered, eps)
    parameter = next((p for p in (weight, bias) if p is not None), None)
    is_per_sample = parameter is not None and parameter.dim() > len(axes)
    summed = [d for d in range(x.dim()) if d not in axes and not (is_per_sample and d == 0)]
    shape = [1 if d in summed else size for d, size in enumerate(x.shape)]
    factor = h.new_ones(()) if weight is None else weight.double().reshape(shape) + weight_offset
    z = (h * factor + (0 if bias is None else bias.double().reshape(shape))).requires_grad_()
    exact = activate(z, activation, negative_slope)
    tolerance = accuracy.norm_bound(h, offset, compute)
    if parameter is None and activation == "none":
        assert_within(y, exact, accuracy.norm_bound(h, offset, x.dtype))
    else:
        rounding = accuracy.ulp(exact, x.dtype) + 4 * accuracy.ulp(z, compute)
        assert_within(y, exact, 1.13 * factor.abs() * tolerance + rounding)

    grad = away_from_the_kink(grad, activation, z, factor.abs() * tolerance)
    incoming = [grad, grad.flip(axes)][: len(results)]
    grads = torch.autograd.grad(results, wanted, incoming)
    (g,) = torch.autograd.grad(exact, z, grad.double())
    along = h * (g * factor * h).mean(axes, keepdim=True)
    dx = (g * factor - along - (g * factor).mean(axes, keepdim=True) * centered) / deviation

    # A line that is NaN still has a share in the bias's gradient, with no allowance of its own.
    tolerance = tolerance.nan_to_num(1e-13 if x.dtype == torch.float64 else 1e-5)
    tolerance, size = tolerance * (10 if x.dtype == torch.float64 else 1), grad.double().abs()
    term = ((size * factor.abs()).amax(axes, keepdim=True) / deviation).expand(x.shape)
    checks = [(dx, term, term * tolerance)]
    if residual is not None:
        checks = [(dx + incoming[1], term.maximum(incoming[1].abs()), term * tolerance)] * 2
    steepness = (1 if activation == "none" else 1 + factor.abs()) if patterned else None
    for own, terms, sizes in ((weight, g * h, size * h.abs().clamp_min(1)), (bias, g, size)):
        if own is not None:
            parts = terms.sum_to_size(shape), *bound_of_sum(sizes, tolerance, summed, steepness)
            checks.append([part.reshape(own.shape) for part in parts])
    assert [each.dtype for each in grads] == [leaf.dtype for leaf in wanted]
    assert_gradients_within(grads, *zip(*checks, strict=True))
    return y, *grads


def check_both_norms(x, dims):
    """With every option on, in one or the other."""
    weight, bias = torch.randn(2, *(x.size(dim) for dim in dims)).to(x.dtype)
    check_layer_norm("layer_norm", x, dims, weight, bias)
    residual = torch.randn_like(x)
    check_layer_norm("rms_norm", x, dims, weight, None, 1e-6, "silu", 1.0, residual=residual)
