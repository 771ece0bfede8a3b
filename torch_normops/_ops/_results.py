"""The dtypes that a formula computes in, and the layout that it returns."""

import torch
from torch import Tensor

from torch_normops._layout import has_gaps, memory_order


def widened(input: Tensor) -> Tensor:
    return input if input.dtype in (torch.float32, torch.float64) else input.float()


def like(input: Tensor, result: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """In the dtype and layout of an operator's full-size result, which a later view may need."""
    result = result.to(dtype or input.dtype)
    if input.is_contiguous() or has_gaps(input):
        return result.contiguous()
    order = memory_order(input)
    return result.permute(order).contiguous().movedim(tuple(range(len(order))), order)
