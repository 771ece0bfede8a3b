"""Maxima and minima over any set of dims.

Indices count row-major over the reduced dims. Keywords beyond those named here, such as ``out=``,
have no kernel and go to PyTorch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_normops._fallback import allow_fallback, falls_back
from torch_normops._library import ops
from torch_normops.functional._dims import Dims, as_list, ascending, is_several, moved_last


class MinMax(NamedTuple):
    """The result of ``minmax``."""

    min: Tensor
    argmin: Tensor
    max: Tensor
    argmax: Tensor


def max(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """``torch.max``: the largest value, or with ``dim`` the named tuple ``(values, indices)``.

    >>> max(torch.tensor([[1.0, 7.0], [7.0, 2.0]]), dim=(0, 1)).indices
    tensor(1)
    """
    return _extreme("max", input, args, kwargs)


def min(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """``torch.min``: the smallest value, or with ``dim`` the named tuple ``(values, indices)``."""
    return _extreme("min", input, args, kwargs)


def argmax(input: Tensor, dim: Dims | None = None, keepdim: bool = False, **kwargs: Any) -> Tensor:
    """``torch.argmax``."""
    return _index("max", input, dim, keepdim, kwargs)


def argmin(input: Tensor, dim: Dims | None = None, keepdim: bool = False, **kwargs: Any) -> Tensor:
    """``torch.argmin``."""
    return _index("min", input, dim, keepdim, kwargs)


def amax(input: Tensor, dim: Dims | None = (), keepdim: bool = False, **kwargs: Any) -> Tensor:
    """``torch.amax``."""
    return _value("amax", input, dim, keepdim, kwargs)


def amin(input: Tensor, dim: Dims | None = (), keepdim: bool = False, **kwargs: Any) -> Tensor:
    """``torch.amin``."""
    return _value("amin", input, dim, keepdim, kwargs)


def aminmax(
    input: Tensor, *, dim: Dims | None = None, keepdim: bool = False, **kwargs: Any
) -> torch.return_types.aminmax:
    """``torch.aminmax``: the named tuple ``(min, max)``."""
    if _falls_back("aminmax", input, kwargs):
        return torch.return_types.aminmax(_stock("aminmax", input, dim, keepdim, kwargs))
    return torch.return_types.aminmax(ops.aminmax.default(input, as_list(dim), keepdim))


def minmax(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> MinMax:
    """Both ends with their indices, from one read of the input.

    >>> minmax(torch.tensor([3.0, 1.0, 4.0]))
    MinMax(min=tensor(1.), argmin=tensor(1), max=tensor(4.), argmax=tensor(2))
    """
    if falls_back("minmax", input):
        dims = () if dim is None else dim
        low, high = (_stock(end, input, dims, keepdim, {}) for end in ("min", "max"))
        return MinMax(*low, *high)
    return MinMax(*ops.reduce_minmax.default(input, as_list(dim), keepdim))


def _extreme(end: str, input: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A tensor is the other operand if it stands alone, and a dim if it is named so.
    if len(args) == 1 and isinstance(args[0], Tensor):
        allow_fallback(end, "two tensors")
        return getattr(torch, end)(input, *args, **kwargs)
    return _reduce(end, input, *args, **kwargs)


def _reduce(
    end: str, input: Tensor, dim: Dims | None = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    if dim is None and keepdim and "axis" not in kwargs:
        raise TypeError(f"{end}: keepdim needs a dim, but got None")
    if _falls_back(end, input, kwargs):
        result = _stock(end, input, dim, keepdim, kwargs)
        return getattr(torch.return_types, end)(result) if is_several(dim) else result
    if dim is None:
        return getattr(ops, "_" + end).default(input)
    result = getattr(ops, "reduce_" + end).default(input, as_list(dim), keepdim)
    return getattr(torch.return_types, end)(result)


def _index(
    end: str, input: Tensor, dim: Dims | None, keepdim: bool, kwargs: dict[str, Any]
) -> Tensor:
    if _falls_back("arg" + end, input, kwargs):
        return _stock("arg" + end, input, dim, keepdim, kwargs)
    return getattr(ops, "reduce_" + end).default(input, as_list(dim), keepdim)[1]


def _value(
    name: str, input: Tensor, dim: Dims | None, keepdim: bool, kwargs: dict[str, Any]
) -> Tensor:
    if _falls_back(name, input, kwargs):
        return getattr(torch, name)(input, **_keywords(as_list(dim), keepdim), **kwargs)
    return getattr(ops, name).default(input, as_list(dim), keepdim)


def _falls_back(name: str, input: Tensor, kwargs: dict[str, Any]) -> bool:
    for keyword, value in kwargs.items():
        if keyword != "out" or value is not None:
            allow_fallback(name, keyword + "=")
            return True
    return falls_back(name, input)


def _keywords(dim: Dims | None, keepdim: bool) -> dict[str, Any]:
    """Only those that were given, since PyTorch picks an overload by them."""
    return ({} if dim is None else {"dim": dim}) | ({"keepdim": True} if keepdim else {})


def _stock(
    name: str, input: Tensor, dim: Dims | None, keepdim: bool, kwargs: dict[str, Any]
) -> Any:
    """Calls one of PyTorch's functions that take a single dim. Several are first made into one."""
    if not is_several(dim):
        return getattr(torch, name)(input, **_keywords(dim, keepdim), **kwargs)
    dims = ascending(name, dim, input.dim())
    rows = moved_last(input, dims).flatten(-len(dims))
    if keepdim:
        kept = [1 if d in dims else size for d, size in enumerate(input.shape)]
        rows = rows.reshape([*kept, rows.size(-1)])
    return getattr(torch, name)(rows, dim=-1, **kwargs)
