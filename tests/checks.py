"""Holds each op, forward and backward, to its float64 formula."""

import math

import torch
from support import ops

from torch_normops._check import accuracy, reference


def assert_within(actual, exact, bound):
    share = accuracy.share_of_bound(actual, exact.detach(), bound)
    assert share <= 1, f"the error is {share:.3g} times its bound"


def gradient_bound(largest_term, dtype):
    """Gradient error is relative to the largest term before cancellation."""
    if dtype.itemsize == 2:
        return 2 * accuracy.ulp(largest_term, dtype)
    floor = torch.finfo(dtype).tiny
    return largest_term.double().clamp_min(floor) * (1e-5 if dtype == torch.float32 else 1e-12)


def with_gradients(function, inputs, grad):
    """The function's result, then its gradient for each input that is not None."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    wanted = [x for x in leaves if x is not None]
    return result.detach(), *torch.autograd.grad(result, wanted, grad.to(result.dtype))


def check_softmax(name, x, axes, grad=None, dtype=None):
    """Holds softmax or log_softmax to the accuracy table, forward and backward."""
    grad = torch.randn(x.shape).to(dtype or x.dtype) if grad is None else grad
    y, dx = with_gradients(lambda x: getattr(ops, name)(x, axes, dtype), [x], grad)
    exact, exact_dx = with_gradients(
        lambda x: getattr(reference, name)(x, axes), [x.double()], grad
    )
    size = grad.double().abs()
    if name == "softmax":
        assert_within(y, exact, accuracy.relative_bound(exact, y.dtype))
        # The backward pass starts from y, whose spacing stops shrinking at the subnormals.
        term = exact.clamp_min(torch.finfo(y.dtype).tiny) * size.amax(axes, keepdim=True)
    else:
        assert_within(y, exact, accuracy.log_softmax_bound(exact, y.dtype))
        term = size + size.sum(axes, keepdim=True)
    bound = gradient_bound(term, x.dtype)
    if name == "softmax" and y.dtype.itemsize == 2:
        # Here an ulp is the dtype's epsilon, relative to the term. The term's own spacing can be
        # half of that, and the rounding of the saved y alone would use up two of those.
        bound = torch.maximum(bound, 2 * torch.finfo(y.dtype).eps * term)
    assert_within(dx, exact_dx, bound)
    return y


def check_l2_normalize(x, dims, eps=0.0, grad=None):
    grad = torch.randn(x.shape).to(x.dtype) if grad is None else grad
    y, dx = with_gradients(lambda x: ops.l2_normalize(x, dims, eps), [x], grad)
    exact = reference.l2_normalize(x, dims, eps)
    assert_within(y, exact, accuracy.relative_bound(exact, x.dtype))

    # Written out, because autograd through the reference overflows at the ends of float64.
    norm = reference.l2_norm(x, dims)
    along = exact * (exact * grad).sum(dims, keepdim=True)
    divisor = norm.clamp_min(eps).masked_fill((norm == 0) & (eps <= 0), math.inf)
    exact_dx = (grad - along.masked_fill(norm < eps, 0)) / divisor
    term = grad.double().abs().amax(dims, keepdim=True) / divisor
    assert_within(dx, exact_dx, gradient_bound(term, x.dtype))
    return y, dx


def check_group_norm(x, groups, weight=None, bias=None, eps=1e-5, activation="none", grad=None):
    grad = torch.randn(x.shape).to(x.dtype) if grad is None else grad
    inputs = [x, weight, bias]
    y, *grads = with_gradients(
        lambda x, w, b: ops.group_norm(x, groups, w, b, eps, activation)[0], inputs, grad
    )
    exact, *exact_grads = with_gradients(
        lambda x, w, b: reference.group_norm(x, groups, w, b, eps, activation)[0],
        [None if t is None else t.double() for t in inputs],
        grad,
    )
    plain, mean, variance = reference.group_norm(x, groups, eps=eps)
    scale = torch.ones(()) if weight is None else reference.by_channel(weight.abs(), x)
    if weight is None and bias is None and activation == "none":
        assert_within(y, exact, accuracy.group_norm_bound(plain, mean, variance, eps, x.dtype))
    compute = torch.float64 if x.dtype == torch.float64 else torch.float32
    tolerance = accuracy.group_norm_bound(plain, mean, variance, eps, compute)
    # No activation is steeper than 1.13; the affine step and the result round once more.
    rounding = accuracy.ulp(exact, x.dtype) + 4 * accuracy.ulp(exact, compute)
    assert_within(y, exact, 1.13 * scale * tolerance + rounding)

    _, our_mean, our_variance = ops.group_norm(x, groups, weight, bias, eps, activation)
    assert our_mean.dtype == our_variance.dtype == compute
    unit = 1e-5 if compute == torch.float32 else 1e-13
    assert_within(our_mean, mean, unit * (variance.sqrt() + 0.02 * mean.abs()))
    assert_within(our_variance, variance, unit * (variance + 0.02 * mean.abs() * variance.sqrt()))

    # "Scaled alike": the forward tolerance, times the largest term of the group or the sum.
    tolerance = tolerance * (1 if compute == torch.float32 else 10)
    weighted = (grad.double().abs() * scale).unflatten(1, (groups, -1)).flatten(2)
    terms = [reference.by_group(weighted.amax(2) / (variance + eps).sqrt(), x)]
    bounds = [terms[0] * tolerance]
    others = [0, *range(2, x.dim())]
    for parameter, factor in ((weight, plain.abs().clamp_min(1)), (bias, 1)):
        if parameter is not None:
            terms.append((grad.double().abs() * factor).amax(others))
            bounds.append(terms[-1] * tolerance.amax(others))
    for ours, theirs, term, bound in zip(grads, exact_grads, terms, bounds, strict=True):
        # A sum can outgrow its terms, and must still be rounded to its dtype.
        rounding = 2 * accuracy.ulp(torch.maximum(term, theirs.abs()), ours.dtype)
        assert_within(ours, theirs, bound + rounding)
    return y, *grads


def check_extrema(x, dims):
    """All six operators, to the bit."""
    axes = sorted(d % x.dim() for d in dims)
    low, high = (reference.extreme(x, axes, end) for end in ("min", "max"))
    for results, expected in [
        (ops.reduce_min(x, dims), low),
        (ops.reduce_max(x, dims), high),
        (ops.reduce_minmax(x, dims), low + high),
        ([ops.amin(x, dims), ops.amax(x, dims)], (low[0], high[0])),
        (ops.aminmax(x, dims), (low[0], high[0])),
    ]:
        for result, exact in zip(results, expected, strict=True):
            wanted = exact.to(x.dtype) if exact.is_floating_point() else exact
            torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)
            assert result.is_contiguous()
    for op, (exact, _) in ((ops.reduce_min, low), (ops.reduce_max, high)):
        assert torch.equal(op(x, dims)[0].signbit()[exact == 0], exact.signbit()[exact == 0])
