"""Softmax and log-softmax over any set of dims."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_normops._fallback import falls_back
from torch_normops._library import ops
from torch_normops.functional._dims import Dims, ascending, is_several, last_dims, moved_last


def softmax(
    input: Tensor, dim: Dims | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """``F.softmax``. ``dim`` may also be a tuple of dims, which are normalized jointly.

    >>> softmax(torch.zeros(2, 1, 2), dim=(0, 2)).flatten()
    tensor([0.2500, 0.2500, 0.2500, 0.2500])
    """
    return _softmax("softmax", input, dim, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: Dims | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """``F.log_softmax``. ``dim`` may also be a tuple of dims, which are normalized jointly.

    >>> log_softmax(torch.zeros(65536, dtype=torch.float16), dim=0)[0]
    tensor(-11.0938, dtype=torch.float16)
    """
    return _softmax("log_softmax", input, dim, _stacklevel, dtype)


def _softmax(
    name: str, input: Tensor, dim: Dims | None, stacklevel: int, dtype: torch.dtype | None
) -> Tensor:
    if dim is None:
        warnings.warn(
            f"Implicit dimension choice for {name} has been deprecated: pass dim.",
            stacklevel=stacklevel,
        )
        dim = 0 if input.dim() in (0, 1, 3) else 1
    use_stock = falls_back(name, input, dtype)
    if use_stock and not is_several(dim):
        return getattr(F, name)(input, dim, dtype=dtype)

    op = getattr(ops, name).default
    axes = [-1] if dim == -1 else ascending(name, dim, input.dim())
    # PyTorch's result is always contiguous.
    if not use_stock and axes[-1] - axes[0] < len(axes):
        return op(input.contiguous(), axes, dtype)
    moved, last = moved_last(input, axes), last_dims(len(axes), input.dim())
    if use_stock:
        output = getattr(F, name)(moved.flatten(last[0]), -1, dtype=dtype).view(moved.shape)
    else:
        output = op(moved, last, dtype)
    return output.movedim(last, axes).contiguous()
