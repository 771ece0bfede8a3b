"""The accuracy that docs/ops.md promises, as an error bound for each element."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_normops._check.reference import by_channel, by_group


def ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of ``dtype`` at each of the values."""
    info = torch.finfo(dtype)
    size = values.double().abs().clamp(info.tiny, info.max)
    power_of_two = (size.view(torch.int64) >> 52 << 52).view(torch.float64)
    return power_of_two * info.eps


def relative_bound(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """For softmax and l2_normalize."""
    if dtype.itemsize == 2:
        return ulp(exact, dtype)
    return exact.abs().clamp_min(torch.finfo(dtype).tiny) * (1e-5 if dtype.itemsize == 4 else 1e-13)


def log_softmax_bound(exact: Tensor, dtype: torch.dtype) -> Tensor:
    return relative_bound(exact, dtype) + (1e-14 if dtype == torch.float64 else 1e-6)


def group_norm_bound(
    exact: Tensor, mean: Tensor, variance: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    return norm_bound(exact, by_group(mean.abs() / (variance + eps).sqrt(), exact), dtype)


def norm_bound(exact: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    """Before the affine step. ``offset`` is the size of the mean, in standard deviations."""
    bound = 1e-5 * exact.abs().clamp_min(1) + 2e-7 * offset
    if dtype == torch.float64:
        return bound * 1e-8
    return bound + ulp(exact, dtype) if dtype.itemsize == 2 else bound


def activated_bound(plain: Tensor, exact: Tensor, dtype: torch.dtype) -> Tensor:
    """From the bound before the affine step, for weights up to 1. No activation is steeper."""
    return 1.13 * plain + ulp(exact, dtype)


def truncated_normal_bound(exact: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize == 2:
        return ulp(exact, dtype)
    return torch.full_like(exact, 1e-6 if dtype == torch.float32 else 1e-14, dtype=torch.float64)


def gradient_bound(largest_term: Tensor, dtype: torch.dtype) -> Tensor:
    """Gradient error is relative to the largest term before cancellation."""
    if dtype.itemsize == 2:
        # The second counts only for a term that is itself too large for the dtype.
        return torch.fmax(2 * ulp(largest_term, dtype), largest_term * torch.finfo(dtype).eps)
    floor = torch.finfo(dtype).tiny
    return largest_term.double().clamp_min(floor) * (1e-5 if dtype == torch.float32 else 1e-12)


def softmax_gradient_bound(
    exact: Tensor, grad: Tensor, dims: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """The backward pass starts from the result, which has been rounded to ``grad``'s dtype."""
    saved = torch.finfo(grad.dtype)
    term = exact.clamp_min(saved.tiny) * grad.double().abs().amax(tuple(dims), keepdim=True)
    bound = gradient_bound(term, dtype)
    return torch.maximum(bound, 2 * saved.eps * term) if saved.bits == 16 else bound


def log_softmax_gradient_bound(grad: Tensor, dims: Sequence[int], dtype: torch.dtype) -> Tensor:
    size = grad.double().abs()
    return gradient_bound(size + size.sum(tuple(dims), keepdim=True), dtype)


def group_norm_gradient_bounds(
    exact: Sequence[Tensor], grad: Tensor, weight: Tensor, plain: Sequence[Tensor], eps: float
) -> list[Tensor]:
    """For the ``exact`` gradients of the input, the weight and the bias.

    ``plain`` is the result, mean and variance without the affine step. Each bound is the forward
    tolerance times the largest term of the group or the sum, plus the rounding of the result.
    """
    z, mean, variance = plain
    size = grad.double().abs()
    weighted = (size * by_channel(weight.abs(), z)).unflatten(1, (mean.size(1), -1)).flatten(2)
    deviation = (variance + eps).sqrt()
    term, offset = (by_group(each / deviation, z) for each in (weighted.amax(2), mean.abs()))
    return norm_gradient_bounds(exact, grad, z, offset, term, [0, *range(2, z.dim())])


def norm_gradient_bounds(
    exact: Sequence[Tensor],
    grad: Tensor,
    z: Tensor,
    offset: Tensor,
    term: Tensor,
    summed: list[int],
) -> list[Tensor]:
    """The same from the input gradient's largest ``term``, and the dims that others sum over."""
    if grad.dtype == torch.float64:
        tolerance = 10 * norm_bound(z, offset, torch.float64)
    else:
        tolerance = norm_bound(z, offset, torch.float32)
    size = grad.double().abs()

    def largest(values: Tensor, like: Tensor) -> Tensor:
        return (values.amax(summed) if summed else values).reshape(like.shape)

    sizes = zip((size * z.abs().clamp_min(1), size), exact[1:], strict=False)
    pairs = [
        (term, tolerance),
        *((largest(s, like), largest(tolerance, like)) for s, like in sizes),
    ]
    return [
        term * share + 2 * ulp(torch.maximum(term, gradient.abs()), grad.dtype)
        for gradient, (term, share) in zip(exact, pairs, strict=True)
    ]


def share_of_bound(actual: Tensor, exact: Tensor, bound: Tensor) -> float:
    """The largest error as a share of its bound: above 1 is wrong. NaN must meet NaN."""
    if actual.shape != exact.shape:
        return torch.inf
    same = (actual == exact.to(actual.dtype)) | (actual.isnan() & exact.isnan())
    shares = ((actual.double() - exact).abs() / bound).nan_to_num(torch.inf, torch.inf)
    return float(shares.detach().masked_fill(same, 0).max()) if shares.numel() else 0.0
