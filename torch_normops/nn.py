"""Modules whose constructors and state dicts match those of ``torch.nn``."""

from typing import Any

import torch
from torch import Tensor

from torch_normops import functional
from torch_normops._activations import check_activation
from torch_normops._dims import Dims

__all__ = ["GroupNorm", "L2Normalize", "LogSoftmax", "Softmax"]


class GroupNorm(torch.nn.GroupNorm):
    """``torch.nn.GroupNorm``, with "silu", "gelu" or "gelu_tanh" fused in if asked.

    >>> GroupNorm(2, 4, activation="silu")(torch.randn(1, 4, 3)).shape
    torch.Size([1, 4, 3])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        *args: Any,
        activation: str = "none",
        **kwargs: Any,
    ) -> None:
        check_activation(activation)
        super().__init__(num_groups, num_channels, *args, **kwargs)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        fused = "" if self.activation == "none" else f", activation={self.activation!r}"
        return super().extra_repr() + fused


class Softmax(torch.nn.Softmax):
    """``torch.nn.Softmax``. ``dim`` may also be a tuple of dims.

    >>> Softmax(dim=(0, 1))(torch.zeros(2, 2))
    tensor([[0.2500, 0.2500],
            [0.2500, 0.2500]])
    """

    def __init__(self, dim: Dims | None = None) -> None:
        super().__init__()  # which refuses a tuple from torch 2.14 on
        self.dim = dim  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(torch.nn.LogSoftmax):
    """``torch.nn.LogSoftmax``. ``dim`` may also be a tuple of dims.

    >>> LogSoftmax(dim=0)(torch.zeros(2))
    tensor([-0.6931, -0.6931])
    """

    def __init__(self, dim: Dims | None = None) -> None:
        super().__init__()
        self.dim = dim  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, self.dim, _stacklevel=5)


class L2Normalize(torch.nn.Module):
    """Divides by ``max(norm, eps)``, with the Euclidean norm taken over ``dim``.

    >>> L2Normalize()(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """

    def __init__(self, dim: Dims | None = 1, eps: float = 1e-12) -> None:
        super().__init__()
        self.dim = dim
        self.eps = eps

    def forward(self, input: Tensor) -> Tensor:
        return functional.normalize(input, dim=self.dim, eps=self.eps)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, eps={self.eps}"
