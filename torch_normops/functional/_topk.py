"""The k largest or smallest elements along a dim."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_normops import _pytorch
from torch_normops._dims import integer
from torch_normops._fallback import allow_fallback, falls_back, goes_first
from torch_normops._library import direct
from torch_normops.functional._extrema import merge_keywords
from torch_normops.functional._subclasses import beneath_subclass
from torch_normops.functional._tracing import as_leaf, call_operator, has_proxy


def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **keywords: Any
) -> torch.return_types.topk:
    """``torch.topk``. Of tied values the first wins, and NaN beats every number.

    >>> topk(torch.tensor([0.0, 1.0, 0.0, 1.0, 1.0]), 2).indices
    tensor([1, 3])
    """
    if keywords:
        given = {} if dim == -1 else {"dim": dim}
        merge_keywords("topk", given, keywords)
        dim, out = given.pop("dim", -1), given.pop("out", None)
        if given:
            raise TypeError(f"topk got an unexpected keyword argument '{next(iter(given))}'")
        if out is not None:
            allow_fallback("topk", "out=")
            return _pytorch.topk(input, k, dim, largest, sorted, out=out)  # type: ignore[arg-type]
    arguments = input, k, dim, largest, sorted
    if not is_dynamo_compiling():
        result = direct.topk(*arguments)
        if result is not None:
            return result
    if has_proxy(input, k):
        return as_leaf(topk, *arguments)
    if goes_first(input):
        return beneath_subclass("topk", {_pytorch.topk: topk}, _pytorch.topk, *arguments)
    if falls_back("topk", input):
        return _pytorch.topk(*arguments)
    if isinstance(k, Tensor) and torch.jit.is_tracing():
        allow_fallback("topk", "a traced k")  # which only PyTorch's own operators follow
        return _pytorch.topk(*arguments)
    if not (isinstance(largest, bool) and isinstance(sorted, bool)):
        raise TypeError(f"topk: largest and sorted must be bools, but got {largest!r}, {sorted!r}")
    count = k if type(k) in (int, torch.SymInt) else integer("topk", "k", k)
    dims = [integer("topk", "dim", dim)]
    return torch.return_types.topk(call_operator("topk", input, count, dims, largest, sorted))
