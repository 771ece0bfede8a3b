"""GroupNorm."""

import math

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_normops import _pytorch
from torch_normops._checkpoints import has_saved_tensor_hooks
from torch_normops._dims import integer
from torch_normops._layout import in_nearest_format, surely
from torch_normops._library import direct
from torch_normops._norm_steps import Options, over_channels
from torch_normops.functional import _script
from torch_normops.functional._norms import alike, any_falls_back, goes_in_steps, has_subclass
from torch_normops.functional._subclasses import beneath_subclass
from torch_normops.functional._tracing import as_leaf, call_operator, has_proxy, scripted_as


@scripted_as(_script.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    activation: str = "none",
    negative_slope: float = 0.01,
) -> Tensor:
    """``F.group_norm``, as ``activation(normalized * (weight_offset + weight) + bias)``.

    The parameters are ``[C]``, or ``[N, C]`` for each sample.

    >>> group_norm(torch.tensor([[1.0, 3.0]]), 1, activation="silu")
    tensor([[-0.2689,  0.7311]])
    """
    if not (is_dynamo_compiling() or has_saved_tensor_hooks()):
        output = direct.group_norm(
            input, num_groups, weight, bias, eps, activation, weight_offset, negative_slope
        )
        if output is not None:
            return output
    given = weight, bias, eps, activation, weight_offset, negative_slope
    return _group_norm(input, num_groups, Options(*given))


def _group_norm(input: Tensor, num_groups: int, options: Options) -> Tensor:
    weight, bias, eps, stock = options.weight, options.bias, options.eps, _pytorch.group_norm
    if has_proxy(input, weight, bias):
        return as_leaf(group_norm, input, num_groups, weight, bias, eps, **options.keywords())
    is_plain = options.activation == "none" and options.has_plain_parameters(1)
    if not is_plain and goes_in_steps(input, weight, bias):
        return over_channels(lambda x, w, b: group_norm(x, num_groups, w, b, eps), input, options)
    output = None if is_dynamo_compiling() else direct.group_norm(input, num_groups, *options)
    if output is not None:
        return output
    if has_subclass(input, weight, bias):
        arguments = input, num_groups, weight, bias, eps
        return beneath_subclass("group_norm", {stock: group_norm}, stock, *arguments)
    if any_falls_back("group_norm", eps, input, weight, bias):
        return over_channels(lambda x, w, b: stock(x, num_groups, w, b, eps), input, options)
    num_groups = integer("group_norm", "num_groups", num_groups)
    _check_like_pytorch(input, num_groups)
    options = alike(options, input.shape[1:2], input.shape[:2])
    return call_operator("group_norm", in_nearest_format(input), num_groups, *options)[0]


def _check_like_pytorch(input: Tensor, num_groups: int) -> None:
    """The two refusals of ``F.group_norm`` that the operator does not have in this form."""
    if input.dim() < 2:
        return
    if num_groups == 0:
        raise ZeroDivisionError("group_norm: num_groups must be positive, but got 0")
    samples, channels, *pixels = input.shape
    if surely(samples * channels // num_groups * math.prod(pixels) == 1):
        raise ValueError(
            "group_norm: Expected more than 1 value per channel, "
            f"but got shape {list(input.shape)} with num_groups={num_groups}"
        )
