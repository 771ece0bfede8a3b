"""Modules whose constructors and state dicts match those of ``torch.nn``."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from torch_normops import functional
from torch_normops._activations import check_activation
from torch_normops._dims import Dims

__all__ = [
    "CrossEntropyLoss",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "L2Normalize",
    "LayerNorm",
    "LogSoftmax",
    "RMSNorm",
    "Softmax",
]


class _Activated(torch.nn.Module):
    """Adds the keywords ``activation`` and ``negative_slope`` to the norm that is the next base."""

    def __init__(
        self, *args: Any, activation: str = "none", negative_slope: float = 0.01, **kwargs: Any
    ) -> None:
        check_activation(activation)
        super().__init__(*args, **kwargs)
        self.activation, self.negative_slope = activation, float(negative_slope)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"negative_slope": 0.01} | state)  # type: ignore[no-untyped-call]  # 0.1.0 had none

    def extra_repr(self) -> str:
        fused = "" if self.activation == "none" else f", activation={self.activation!r}"
        slope = f", negative_slope={self.negative_slope}" if self.activation == "leaky_relu" else ""
        return super().extra_repr() + fused + slope


class GroupNorm(_Activated, torch.nn.GroupNorm):
    """``torch.nn.GroupNorm``, with an activation fused in if asked.

    >>> GroupNorm(2, 4, activation="silu")(torch.randn(1, 4, 3)).shape
    torch.Size([1, 4, 3])
    """

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(
            input,
            self.num_groups,
            self.weight,
            self.bias,
            self.eps,
            activation=self.activation,
            negative_slope=self.negative_slope,
        )


class _OverDims(_Activated):
    """Adds ``dim`` and ``weight_offset`` too. A new weight and its offset add up to 1."""

    weight: Any

    def __init__(
        self, *args: Any, dim: int | None = None, weight_offset: float = 0.0, **kwargs: Any
    ) -> None:
        self.dim, self.weight_offset = dim, weight_offset
        super().__init__(*args, **kwargs)
        if weight_offset != 0 and self.weight is None:
            raise RuntimeError(f"weight_offset must be 0 without a weight, but got {weight_offset}")

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def extra_repr(self) -> str:
        dim = "" if self.dim is None else f", dim={self.dim}"
        offset = f", weight_offset={self.weight_offset}" if self.weight_offset else ""
        return super().extra_repr() + dim + offset


def _keep_from_being_bypassed(module: torch.nn.Module, arguments: object) -> None:
    """``TransformerEncoderLayer`` may use a norm's parameters alone, unless the norm has a hook."""


class LayerNorm(_OverDims, torch.nn.LayerNorm):
    """``torch.nn.LayerNorm``, with the keywords of ``functional.layer_norm``.

    >>> LayerNorm(3, dim=1)(torch.randn(2, 3, 5, 5)).shape
    torch.Size([2, 3, 5, 5])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (self.dim, self.weight_offset, self.activation) != (None, 0, "none"):
            self.register_forward_pre_hook(_keep_from_being_bypassed)

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(
            input,
            self.normalized_shape,
            self.weight,
            self.bias,
            self.eps,
            dim=self.dim,
            weight_offset=self.weight_offset,
            activation=self.activation,
            negative_slope=self.negative_slope,
        )


class RMSNorm(_OverDims, torch.nn.RMSNorm):
    """``torch.nn.RMSNorm``, with the keywords of ``functional.layer_norm``.

    >>> RMSNorm(2, weight_offset=1.0).weight.tolist()
    [0.0, 0.0]
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.eps,
            dim=self.dim,
            weight_offset=self.weight_offset,
            activation=self.activation,
            negative_slope=self.negative_slope,
        )


class _InstanceNorm(_Activated, torch.nn.modules.instancenorm._InstanceNorm):
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):  # of unknown rank, so FX gets a leaf, as it does for PyTorch's
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        return super().forward(input)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        """PyTorch's ``forward`` checks the input, gives it a batch dim, and calls this."""
        return functional.instance_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
            activation=self.activation,
            negative_slope=self.negative_slope,
        )


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """``torch.nn.InstanceNorm1d``, with an activation fused in if asked.

    >>> InstanceNorm1d(1, activation="relu")(torch.tensor([[1.0, 3.0]]))
    tensor([[0.0000, 1.0000]])
    """


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """``torch.nn.InstanceNorm2d``, with an activation fused in if asked."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """``torch.nn.InstanceNorm3d``, with an activation fused in if asked."""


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


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """``torch.nn.CrossEntropyLoss``, with the keywords of ``functional.cross_entropy``.

    >>> CrossEntropyLoss(dtype=torch.float32)(torch.zeros(1, 8).half(), torch.tensor([3]))
    tensor(2.0794)
    """

    def __init__(
        self,
        *args: Any,
        softcap: float | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.softcap, self.dtype = softcap, dtype

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            dtype=self.dtype,
        )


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
