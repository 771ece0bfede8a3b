"""LayerNorm and RMSNorm, alone and after a residual sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.compiler import is_dynamo_compiling

from torch_normops import _pytorch
from torch_normops._checkpoints import has_saved_tensor_hooks
from torch_normops._dims import integer, is_several
from torch_normops._layout import in_nearest_format, is_sliced, surely
from torch_normops._library import direct
from torch_normops._norm_steps import Options, over_dims, plain_norm
from torch_normops.functional._norms import (
    alike,
    any_falls_back,
    goes_in_steps,
    has_shape,
    has_subclass,
)
from torch_normops.functional._subclasses import beneath_subclass
from torch_normops.functional._tracing import as_leaf, call_operator, has_proxy


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    weight_offset: float = 0.0,
    activation: str = "none",
    negative_slope: float = 0.01,
) -> Tensor:
    """``F.layer_norm``, as ``activation(normalized * (weight_offset + weight) + bias)``.

    ``dim`` is the first of the dims that ``normalized_shape`` describes, if they are not the last.
    The parameters have that shape, or values for each sample, such as ``[N, 1, C]``.

    >>> layer_norm(torch.tensor([[1.0, 0.0], [3.0, 8.0]]), [2], dim=0, activation="relu")
    tensor([[0.0000, 0.0000],
            [1.0000, 1.0000]])
    """
    if not (is_dynamo_compiling() or has_saved_tensor_hooks()):
        output = direct.layer_norm(
            input,
            normalized_shape,
            dim,
            weight,
            bias,
            eps,
            activation,
            weight_offset,
            negative_slope,
        )
        if output is not None:
            return output
    given = weight, bias, eps, activation, weight_offset, negative_slope
    return _norm("layer_norm", input, normalized_shape, dim, given)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
    activation: str = "none",
    negative_slope: float = 0.01,
) -> Tensor:
    """``F.rms_norm``, with a bias and the keywords of ``layer_norm``.

    >>> rms_norm(torch.tensor([3e19, -4e19]), [2], torch.zeros(2), weight_offset=1.0)
    tensor([ 0.8485, -1.1314])
    """
    if not (is_dynamo_compiling() or has_saved_tensor_hooks()):
        output = direct.rms_norm(
            input,
            normalized_shape,
            dim,
            weight,
            bias,
            eps,
            activation,
            weight_offset,
            negative_slope,
        )
        if output is not None:
            return output
    given = weight, bias, eps, activation, weight_offset, negative_slope
    return _norm("rms_norm", input, normalized_shape, dim, given)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    weight_offset: float = 0.0,
    activation: str = "none",
    negative_slope: float = 0.01,
) -> tuple[Tensor, Tensor]:
    """``layer_norm(input + residual, ...)``, and that sum.

    >>> add_layer_norm(torch.tensor([1.0, 2.0]), torch.tensor([0.0, 2.0]), [2])
    (tensor([-1.0000,  1.0000]), tensor([1., 4.]))
    """
    if not (is_dynamo_compiling() or has_saved_tensor_hooks()):
        results = direct.add_layer_norm(
            input,
            residual,
            normalized_shape,
            dim,
            weight,
            bias,
            eps,
            activation,
            weight_offset,
            negative_slope,
        )
        if results is not None:
            return results
    given = weight, bias, eps, activation, weight_offset, negative_slope
    return _add_norm("layer_norm", input, residual, normalized_shape, dim, given)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
    activation: str = "none",
    negative_slope: float = 0.01,
) -> tuple[Tensor, Tensor]:
    """``rms_norm(input + residual, ...)``, and that sum.

    >>> add_rms_norm(torch.tensor([1.0, 2.0]), torch.tensor([2.0, 2.0]), [2])
    (tensor([0.8485, 1.1314]), tensor([3., 4.]))
    """
    if not (is_dynamo_compiling() or has_saved_tensor_hooks()):
        results = direct.add_rms_norm(
            input,
            residual,
            normalized_shape,
            dim,
            weight,
            bias,
            eps,
            activation,
            weight_offset,
            negative_slope,
        )
        if results is not None:
            return results
    given = weight, bias, eps, activation, weight_offset, negative_slope
    return _add_norm("rms_norm", input, residual, normalized_shape, dim, given)


_DROP_INS: dict[str, Callable[..., Any]] = {
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "add_layer_norm": add_layer_norm,
    "add_rms_norm": add_rms_norm,
}


def _norm(
    name: str, input: Tensor, shape: Sequence[int], dim: int | None, given: tuple[Any, ...]
) -> Tensor:
    options, ours, stock = Options(*given), _DROP_INS[name], _pytorch.NORMS[name]
    if has_proxy(input, *given):
        return as_leaf(ours, input, shape, dim=dim, **options._asdict())
    tensors, eps, centered = (
        (input, options.weight, options.bias),
        options.eps,
        name == "layer_norm",
    )
    is_plain = _is_plain(centered, shape, dim, options)

    def in_steps(norm: Callable[..., Tensor]) -> Tensor:
        plain = plain_norm(norm, centered, shape, eps)
        if is_plain:
            return plain(*tensors)
        # A nested tensor has no sizes to check.
        found = (
            range(-len(shape), 0)
            if input.is_nested and dim is None
            else _dims(name, input, shape, dim)
        )
        dims = [d % input.dim() for d in found]
        return over_dims(plain, input, dims, options, takes_bias=centered)

    if not is_plain and goes_in_steps(*tensors):
        return in_steps(ours)
    output = None if is_dynamo_compiling() else getattr(direct, name)(input, shape, dim, *given)
    if output is not None:
        return output
    if has_subclass(*tensors):
        return beneath_subclass(name, {stock: ours}, in_steps, stock)
    if any_falls_back(name, 0.0 if eps is None and not centered else eps, *tensors):
        return in_steps(stock)
    dims = _dims(name, input, shape, dim)
    if dim is None and not centered:
        input = in_nearest_format(input)
    elif dim is None and not is_sliced(input):
        input = input.contiguous()
    return call_operator(name, input, dims, *_fitted(options, centered, input, dims))


def _add_norm(
    name: str,
    input: Tensor,
    residual: Tensor,
    shape: Sequence[int],
    dim: int | None,
    given: tuple[Any, ...],
) -> tuple[Tensor, Tensor]:
    options, centered = Options(*given), name == "layer_norm"
    if has_proxy(input, residual, *given):
        return as_leaf(
            _DROP_INS["add_" + name], input, residual, shape, dim=dim, **options._asdict()
        )
    tensors = input, residual, options.weight, options.bias
    eps = 0.0 if options.eps is None and not centered else options.eps
    if (
        goes_in_steps(*tensors)
        or not _can_add(input, residual)
        or any_falls_back("add_" + name, eps, *tensors)
    ):
        total = input + residual
        return _norm(name, total, shape, dim, given), total
    dims = _dims("add_" + name, input, shape, dim)
    return call_operator(
        "add_" + name, input, residual, dims, *_fitted(options, centered, input, dims)
    )


def _can_add(input: Tensor, residual: Tensor) -> bool:
    """Whether the operator would give the dtypes and the layouts of the two separate steps."""
    return (
        isinstance(input, Tensor)
        and isinstance(residual, Tensor)
        and input.layout == residual.layout == torch.strided
        and not (input.is_nested or residual.is_nested)
        and input.dtype == residual.dtype
        and has_shape(residual, input.shape)
        and input.is_contiguous()
    )


def _is_plain(centered: bool, shape: Sequence[int], dim: int | None, options: Options) -> bool:
    """Whether PyTorch's function can take the whole call."""
    rank = len(shape) if is_several(shape) else 1
    has_more = (
        dim is not None or options.activation != "none" or not (centered or options.bias is None)
    )
    return not has_more and options.has_plain_parameters(rank)


def _dims(name: str, input: Tensor, shape: Sequence[int], dim: int | None) -> list[int]:
    """Counted from the back unless ``dim`` is not, so that a trace serves other ranks too."""
    if not is_several(shape):
        raise TypeError(f"{name}: normalized_shape must be a tuple of ints, but got {shape!r}")
    if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        shape = [
            s if isinstance(s, (int, SymInt)) else integer(name, "each of normalized_shape", s)
            for s in shape
        ]
    count, rank = len(shape), input.dim()
    first = -count if dim is None else integer(name, "dim", dim)
    if dim is not None and not -rank <= first < rank:
        raise IndexError(
            f"{name}: dim must be in [{-rank}, {rank - 1}] "
            f"for a tensor of rank {rank}, but got {dim}"
        )
    start = first + rank if first < 0 else first
    sizes = zip(input.shape[start:], shape, strict=False)
    if not (count > 0 and 0 <= start <= rank - count) or any(surely(a != b) for a, b in sizes):
        where = "last dims" if dim is None else f"dims from {dim} on"
        error = ValueError if name.endswith("rms_norm") and count > rank else RuntimeError
        raise error(
            f"{name}: normalized_shape must be the sizes of one or more of the input's {where}, "
            f"but got {list(shape)} for shape {list(input.shape)}"
        )
    return list(range(first, first + count))


def _fitted(options: Options, centered: bool, input: Tensor, dims: list[int]) -> Options:
    """As the operator takes them."""
    if not centered:  # PyTorch's has a default eps, and takes a weight of any floating dtype
        least = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
        weight, bias = (
            p if p is None or p.dtype == input.dtype else p.float() for p in options[:2]
        )
        options = Options(weight, bias, least if options.eps is None else options.eps, *options[3:])
    kept = [dim for dim in range(input.dim()) if dim not in dims and dim - input.dim() not in dims]
    if 0 not in kept:
        return options
    per_sample = [1 if dim in kept[1:] else size for dim, size in enumerate(input.shape)]
    return alike(options, [input.size(dim) for dim in dims], per_sample)
