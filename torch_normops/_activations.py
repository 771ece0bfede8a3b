"""What a norm does after it has standardized, with PyTorch's own ops. TorchScript compiles it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def check_activation(activation: str) -> None:
    if activation not in ("none", "relu", "leaky_relu", "silu", "gelu", "gelu_tanh"):
        raise RuntimeError(
            "activation must be 'none', 'relu', 'leaky_relu', 'silu', 'gelu' or 'gelu_tanh', "
            f"but got '{activation}'"
        )


def activate(input: Tensor, activation: str, negative_slope: float = 0.01) -> Tensor:
    check_activation(activation)
    if activation == "relu":
        return F.relu(input)
    if activation == "leaky_relu":
        return F.leaky_relu(input, negative_slope)
    if activation == "silu":
        return F.silu(input)
    if activation == "gelu":
        return F.gelu(input)
    if activation == "gelu_tanh":
        return F.gelu(input, approximate="tanh")
    return input


def modulate(input: Tensor, weight: Tensor | None, bias: Tensor | None, offset: float) -> Tensor:
    """``input * (offset + weight) + bias``, in the input's dtype. The parameters must broadcast."""
    if weight is not None:
        weight = in_dtype(weight, input.dtype)
        input = input * (weight if offset == 0 else weight + offset)
    elif offset != 0:
        raise RuntimeError(f"weight_offset must be 0 without a weight, but got {offset}")
    return input if bias is None else input + in_dtype(bias, input.dtype)


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike ``Tensor.to``, it leaves no idle node in an ONNX graph."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
