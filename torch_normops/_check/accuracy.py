"""The accuracy that docs/ops.md promises, as an error bound for each element."""

import torch
from torch import Tensor

from torch_normops._check.reference import by_group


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
    """Before the affine step."""
    offset = by_group(mean.abs() / (variance + eps).sqrt(), exact)
    bound = 1e-5 * exact.abs().clamp_min(1) + 2e-7 * offset
    if dtype == torch.float64:
        return bound * 1e-8
    return bound + ulp(exact, dtype) if dtype.itemsize == 2 else bound


def truncated_normal_bound(exact: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize == 2:
        return ulp(exact, dtype)
    return torch.full_like(exact, 1e-6 if dtype == torch.float32 else 1e-14, dtype=torch.float64)


def share_of_bound(actual: Tensor, exact: Tensor, bound: Tensor) -> float:
    """The largest error as a share of its bound: above 1 is wrong. NaN must meet NaN."""
    if actual.shape != exact.shape:
        return torch.inf
    same = (actual == exact.to(actual.dtype)) | (actual.isnan() & exact.isnan())
    shares = ((actual.double() - exact).abs() / bound).nan_to_num(torch.inf, torch.inf)
    return float(shares.detach().masked_fill(same, 0).max()) if shares.numel() else 0.0
