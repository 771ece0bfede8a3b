"""The normalizations in the subset of Python that TorchScript compiles. ``dim`` is one int."""

import torch
from torch import Tensor

from torch_normops import _library, _pytorch
from torch_normops._activations import activate, modulate
from torch_normops._layout import in_nearest_format, in_own_order
from torch_normops._norm_steps import by_channel


def has_kernel(input: Tensor) -> bool:
    on_device = input.is_cpu or input.is_meta or (input.is_cuda and _library.HAS_CUDA)
    is_strided = input.layout == torch.strided and not input.is_nested
    return on_device and is_strided and input.is_floating_point()


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "none",
    weight_offset: float = 0.0,
    negative_slope: float = 0.01,
) -> Tensor:
    if has_kernel(input):
        return torch.ops.normops.group_norm(
            in_nearest_format(input),
            num_groups,
            weight,
            bias,
            eps,
            activation,
            weight_offset,
            negative_slope,
        )[0]
    output = modulate(
        _pytorch.group_norm(input, num_groups, None, None, eps),
        None if weight is None else by_channel(weight, input),
        None if bias is None else by_channel(bias, input),
        weight_offset,
    )
    return activate(output, activation, negative_slope)


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    if not has_kernel(input):
        return _pytorch.softmax(input, dim, _stacklevel, dtype)
    return torch.ops.normops.softmax(input.contiguous(), axes(dim, input.dim()), dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    if not has_kernel(input):
        return _pytorch.log_softmax(input, dim, _stacklevel, dtype)
    return torch.ops.normops.log_softmax(input.contiguous(), axes(dim, input.dim()), dtype)


def normalize(
    input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    if p != 2 or out is not None or not has_kernel(input):
        return _pytorch.normalize(input, p, dim, eps, out)
    return torch.ops.normops.l2_normalize(in_own_order(input), [dim], eps)


def implicit_softmax_dim(rank: int) -> int:
    return 0 if rank in (0, 1, 3) else 1


def axes(dim: int | None, rank: int) -> list[int]:
    if dim is None:
        return [implicit_softmax_dim(rank)]
    # One that is out of range stays so, for the operator to refuse.
    return [dim + rank if -rank <= dim < 0 else dim]
