"""L2 normalization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_normops._fallback import allow_fallback, falls_back
from torch_normops._library import ops
from torch_normops.functional._dims import Dims, as_list


def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: Dims | None = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Tensor:
    """``F.normalize``, right also where the squares overflow or underflow.

    >>> normalize(torch.tensor([[3e19, 4e19]]))
    tensor([[0.6000, 0.8000]])
    """
    if p != 2 or out is not None:
        allow_fallback("normalize", "out=" if p == 2 else f"p={p}")
    elif not falls_back("normalize", input):
        # PyTorch keeps the dim order even of input with gaps, which the op has to copy anyway.
        if (
            not input.is_contiguous()
            and torch.empty_like(input, device="meta").stride() != input.stride()
        ):
            input = input.clone()
        return ops.l2_normalize.default(input, as_list(dim), eps)
    return F.normalize(input, p, dim, eps, out)  # type: ignore[arg-type]
