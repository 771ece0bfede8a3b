"""What a probe found a foreign norm to compute, and how our kernels compute the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_normops import functional
from torch_normops._activations import activate, in_dtype, modulate
from torch_normops._fallback import allow_fallback, falls_back, goes_first
from torch_normops._layout import in_nearest_format, in_own_order, is_channels_last
from torch_normops._patch.layers import NO_ACTIVATION, Activation
from torch_normops._patch.traits import is_other_shape
from torch_normops._recording import snapshot

Layout = Callable[[Tensor, int], Tensor]
# By the dtypes of the input and of the parameters.
ResultDtypes = dict[tuple[torch.dtype, torch.dtype], torch.dtype]


def _as_given(input: Tensor, dim: int) -> Tensor:
    return input if input.is_contiguous() else in_own_order(input)


def _normalized_innermost(input: Tensor, dim: int) -> Tensor:
    return input.movedim(dim, -1).contiguous().movedim(-1, dim)


def _contiguous(input: Tensor, dim: int) -> Tensor:
    return input.contiguous()


def _nearest_format(input: Tensor, dim: int) -> Tensor:
    return in_nearest_format(input)


# Each lays the input out as the result is to be.
LAYOUTS: tuple[Layout, ...] = (_as_given, _contiguous, _normalized_innermost, _nearest_format)


@dataclass(frozen=True)
class Formula:
    """``normalized * gain * (weight_offset + weight) + bias``, for inputs of one rank."""

    function: str  # layer_norm, rms_norm or normalize
    dim: int  # the first of those that `shape` describes
    shape: tuple[int, ...] | None  # of the parameters. None for one dim of any size
    is_per_row: bool  # whether only the last of those dims is normalized, as for each head
    eps: float
    weight: str | None  # the attribute's name
    bias: str | None
    weight_offset: float
    gain: float
    layout: Layout | None = None  # None if it is known only for contiguous input

    def parameters(self, module: Any) -> tuple[Tensor | None, Tensor | None]:
        weight = None if self.weight is None else getattr(module, self.weight)
        return weight, None if self.bias is None else getattr(module, self.bias)

    def takes(self, input: Tensor) -> bool:
        if self.layout is None and not input.is_contiguous():
            return False
        if self.shape is None:
            return True
        return not is_other_shape(input.shape[self.dim : self.dim + len(self.shape)], self.shape)

    def compute(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
        activation: Activation = NO_ACTIVATION,
    ) -> Tensor:
        if self.layout is not None:
            input = self.layout(input, self.dim)
        if input.dtype != dtype:
            input = in_dtype(input, torch.promote_types(input.dtype, dtype))
        weight, bias = self._fitted(weight, input), self._fitted(bias, input)
        if self.function == "normalize":
            output = self._normalize(input, weight, bias, activation)
        elif self.is_per_row:
            output = self._standardize(input, input.dim() - 1, input.shape[-1:], None, None)
            output = activate(modulate(output, weight, bias, self.weight_offset), *activation)
        else:
            shape = self.shape or (input.size(self.dim),)
            output = self._standardize(input, self.dim, shape, weight, bias, activation)
        if goes_first(input) and output.stride() != input.stride():  # it has gone in steps
            output = torch.empty_like(input).copy_(output)
        return in_dtype(output, dtype)

    def _fitted(self, parameter: Tensor | None, input: Tensor) -> Tensor | None:
        if parameter is None or self.shape is None:
            return None
        if parameter.dim() != len(self.shape):
            parameter = parameter.reshape(self.shape)
        return parameter if parameter.dtype == input.dtype else parameter.float()

    def _standardize(
        self,
        input: Tensor,
        dim: int,
        shape: Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        activation: Activation = NO_ACTIVATION,
    ) -> Tensor:
        norm: Any = functional.rms_norm if self.function == "rms_norm" else functional.layer_norm
        return norm(
            input,
            shape,
            weight,
            bias=bias,
            eps=self.eps,
            dim=dim,
            weight_offset=0.0 if weight is None else self.weight_offset,
            activation=activation.name,
            negative_slope=activation.negative_slope,
        )

    def _normalize(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, activation: Activation
    ) -> Tensor:
        """This clamps the norm where RMSNorm adds eps, so the rest takes a pass of its own."""
        unit = functional.normalize(input, dim=self.dim, eps=self.eps)
        if weight is None:
            return activate(unit if self.gain == 1 else unit * self.gain, *activation)
        wide = torch.promote_types(unit.dtype, torch.float32)
        weight = (in_dtype(weight, wide) + self.weight_offset) * self.gain
        if self.dim == 1 and unit.dim() > 2 and (unit.is_contiguous() or is_channels_last(unit)):
            # With these statistics, InstanceNorm only scales, shifts and activates.
            return functional.instance_norm(
                unit,
                torch.zeros_like(weight),
                torch.ones_like(weight),
                weight,
                None if bias is None else in_dtype(bias, wide),
                use_input_stats=False,
                eps=0.0,
                activation=activation.name,
                negative_slope=activation.negative_slope,
            )
        shape = [-1] + [1] * (unit.dim() - 1 - self.dim)
        bias = None if bias is None else bias.view(shape)
        return activate(modulate(unit, weight.view(shape), bias, 0.0), *activation)


@dataclass(frozen=True)
class Behaviour:
    """A call that the probe has not covered goes to the class's own ``forward``."""

    formulas: dict[int, Formula]  # by the input's rank
    dtypes: ResultDtypes
    dtypes_in_cuda_autocast: ResultDtypes
    dtypes_in_cpu_autocast: ResultDtypes

    def run(
        self, module: Any, input: Tensor, activation: Activation, followers: Sequence[Any]
    ) -> Tensor:
        name = type(module).__name__
        if _has_kernel(name, input):
            formula = self.formulas.get(input.dim())
            if formula is None or not formula.takes(input):
                allow_fallback(name, "an input of this shape or layout")
            elif _is_split(input, formula.dim):
                allow_fallback(name, "a DTensor that is sharded along the normalized dims")
            else:
                weight, bias = formula.parameters(module)
                if dtype := self._result_dtype(name, input, weight, bias):
                    kept = snapshot(input, weight, bias)
                    return formula.compute(kept, weight, bias, dtype, activation)
        return activate(type(module).forward(module, input), *activation)

    def _result_dtype(
        self, name: str, input: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> torch.dtype | None:
        if not (weight is None or _has_kernel(name, weight)):
            return None
        if not (bias is None or _has_kernel(name, bias)):
            return None
        if input.is_cpu:
            dtypes = (
                self.dtypes_in_cpu_autocast if torch.is_autocast_enabled("cpu") else self.dtypes
            )
        else:
            is_cast = input.is_cuda and torch.is_autocast_enabled("cuda")
            dtypes = self.dtypes_in_cuda_autocast if is_cast else self.dtypes
        given = input.dtype, (input if weight is None else weight).dtype
        if given in dtypes and (bias is None or bias.dtype == given[1]):
            return dtypes[given]
        allow_fallback(name, "this mix of dtypes and autocast")
        return None


def _has_kernel(name: str, tensor: Tensor) -> bool:
    """A subclass that only has rules for functions is left to the drop-ins, which ask it."""
    return goes_first(tensor) or not falls_back(name, tensor)


def _is_split(input: Tensor, dim: int) -> bool:
    """We would gather such a DTensor, where the class's own ops exchange only their sums."""
    return type(input) is not Tensor and any(
        placement.is_shard() and placement.dim >= dim
        for placement in getattr(input, "placements", ())
    )
