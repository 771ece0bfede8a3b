"""The activations that GroupNorm can fuse."""

import torch.nn.functional as F
from torch import Tensor


def check_activation(activation: str) -> None:
    if activation not in ("none", "silu", "gelu", "gelu_tanh"):
        raise RuntimeError(
            "group_norm: activation must be 'none', 'silu', 'gelu' or 'gelu_tanh', "
            f"but got '{activation}'"
        )


def activate(input: Tensor, activation: str) -> Tensor:
    """With PyTorch's own ops."""
    check_activation(activation)
    if activation == "silu":
        return F.silu(input)
    if activation == "gelu":
        return F.gelu(input)
    if activation == "gelu_tanh":
        return F.gelu(input, approximate="tanh")
    return input
