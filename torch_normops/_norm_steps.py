"""The norms with all their options, in steps around a norm that has only PyTorch's arguments.

This is what fallbacks, tensor subclasses and ONNX exporters get.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_normops._activations import activate, in_dtype, modulate
from torch_normops._dims import last_dims, moved_last

PlainNorm = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]  # of input, weight and bias


class Options(NamedTuple):
    """The last arguments of every norm's operator."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    activation: str = "none"
    weight_offset: float = 0.0
    negative_slope: float = 0.01

    def keywords(self) -> dict[str, Any]:
        """Those that PyTorch lacks, as the drop-ins take them."""
        return dict(zip(self._fields[3:], self[3:], strict=True))

    def has_plain_parameters(self, rank: int) -> bool:
        """Whether PyTorch's function can take them, which wants them of that rank."""
        parameters = (self.weight, self.bias)
        return self.weight_offset == 0 and not any(
            isinstance(p, Tensor) and p.dim() > rank for p in parameters
        )

    def finish(self, standardized: Tensor, lined_up: Callable[[Tensor], Tensor]) -> Tensor:
        """``lined_up`` makes a parameter broadcast against the input."""
        weight, bias = (p if p is None else lined_up(p) for p in (self.weight, self.bias))
        wide = in_dtype(standardized, torch.promote_types(standardized.dtype, torch.float32))
        output = self.activated(modulate(wide, weight, bias, self.weight_offset))
        return in_dtype(output, standardized.dtype)

    def activated(self, input: Tensor) -> Tensor:
        return activate(input, self.activation, self.negative_slope)


def by_channel(parameter: Tensor, input: Tensor) -> Tensor:
    """Lines [C] or [N, C] values up with an [N, C, *] input."""
    return parameter.reshape(list(parameter.shape) + [1] * (input.dim() - 2))


def by_position(parameter: Tensor, input: Tensor, dims: Sequence[int]) -> Tensor:
    """Lines values for the ascending ``dims`` up with the input, as those of each sample are."""
    if parameter.dim() == input.dim():
        return parameter
    sizes = dict(zip(dims, parameter.shape, strict=True))
    return parameter.reshape([sizes.get(dim, 1) for dim in range(input.dim())])


def plain_norm(norm: Any, takes_bias: bool, shape: Sequence[int], eps: float | None) -> PlainNorm:
    """From a function like ``F.layer_norm``, or like ``F.rms_norm``, which takes no bias."""
    if takes_bias:
        return lambda input, weight, bias: norm(input, shape, weight, bias, eps)
    return lambda input, weight, _: norm(input, shape, weight, eps)


def over_channels(norm: PlainNorm, input: Tensor, options: Options) -> Tensor:
    if options.has_plain_parameters(1):
        return options.activated(norm(input, options.weight, options.bias))
    return options.finish(norm(input, None, None), lambda p: by_channel(p, input))


def over_dims(
    norm: PlainNorm, input: Tensor, dims: list[int], options: Options, takes_bias: bool
) -> Tensor:
    """``norm`` is over as many last dims."""
    is_plain = options.has_plain_parameters(len(dims)) and (takes_bias or options.bias is None)
    weight, bias = (options.weight, options.bias) if is_plain else (None, None)
    output, last = norm(moved_last(input, dims), weight, bias), last_dims(len(dims), input.dim())
    output = output if dims == last else output.movedim(last, dims)
    if is_plain:
        return options.activated(output)
    return options.finish(output, lambda p: by_position(p, input, dims))
