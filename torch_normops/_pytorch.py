"""PyTorch's own functions, as they were when this package was imported.

A program may assign a drop-in over one of them. A fallback that looked it up would call itself.
"""

from typing import Any

import torch
from torch import Tensor, amax, amin, aminmax, argmax, argmin, logsumexp, max, min, topk
from torch.nn.functional import (
    cross_entropy,
    group_norm,
    instance_norm,
    layer_norm,
    log_softmax,
    normalize,
    rms_norm,
    softmax,
)

from torch_normops._dims import Dims, as_rows, ascending, from_rows, is_several

__all__ = [
    "cross_entropy",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "normalize",
    "rms_norm",
    "softmax",
    "topk",
]

NORMS: dict[str, Any] = {"layer_norm": layer_norm, "rms_norm": rms_norm}
SOFTMAXES: dict[str, Any] = {"softmax": softmax, "log_softmax": log_softmax}
SPREADS: dict[str, Any] = {"std": torch.std, "var": torch.var, "var_mean": torch.var_mean}
REDUCTIONS: dict[str, Any] = {
    "amax": amax,
    "amin": amin,
    "aminmax": aminmax,
    "argmax": argmax,
    "argmin": argmin,
    "max": max,
    "min": min,
}


def softmax_over(name: str, input: Tensor, dim: Dims, dtype: torch.dtype | None) -> Tensor:
    """The softmax or log-softmax over one dim, or over several that are first made into one."""
    if not is_several(dim):
        return SOFTMAXES[name](input, dim, dtype=dtype)
    axes = ascending(name, dim, input.dim())
    rows = SOFTMAXES[name](as_rows(input, axes), -1, dtype=dtype)
    return from_rows(rows, input, axes).contiguous()


def reduce_over(
    name: str, input: Tensor, dim: Dims | None = None, keepdim: bool = False, out: Any = None
) -> Any:
    """Where PyTorch's reduction takes a single dim, several are first made into one."""
    if name == "minmax":
        dims = () if dim is None else dim
        low, high = (reduce_over(end, input, dims, keepdim) for end in ("min", "max"))
        return (*low, *high)
    if is_several(dim) and name not in ("amax", "amin"):
        input = as_rows(input, ascending(name, dim, input.dim()), keepdim)
        dim, keepdim = -1, False
    return REDUCTIONS[name](input, **given_keywords(dim, keepdim, out))


def given_keywords(dim: Dims | None, keepdim: bool, out: Any) -> dict[str, Any]:
    """Only those that were given, since PyTorch picks an overload by them."""
    keywords = {"dim": dim, "keepdim": keepdim or None, "out": out}
    return {keyword: value for keyword, value in keywords.items() if value is not None}
