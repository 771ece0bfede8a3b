"""GroupNorm."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from torch_normops._fallback import falls_back
from torch_normops._library import ops

STOCK_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda z: z,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def check_activation(activation: str) -> None:
    if activation not in STOCK_ACTIVATIONS:
        raise RuntimeError(
            "group_norm: activation must be 'none', 'silu', 'gelu' or 'gelu_tanh', "
            f"but got {activation!r}"
        )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str = "none",
) -> Tensor:
    """``F.group_norm``, followed in the same pass by "silu", "gelu" or "gelu_tanh" if asked.

    >>> group_norm(torch.tensor([[1.0, 3.0]]), 1, activation="silu")
    tensor([[-0.2689,  0.7311]])
    """
    if falls_back("group_norm", input):
        check_activation(activation)
        return STOCK_ACTIVATIONS[activation](F.group_norm(input, num_groups, weight, bias, eps))
    # The op keeps any dense strides; PyTorch gives one of the standard formats.
    if not (input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)):
        input = input.contiguous(memory_format=suggest_memory_format(input))
    return ops.group_norm.default(input, num_groups, weight, bias, eps, activation)[0]
