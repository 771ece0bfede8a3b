"""What a norm does after it has standardized, which needs nothing from other ranks.

It is InstanceNorm's kernel with a given mean of 0 and variance of 1. So the activations and the
sums for the parameters' gradients are those of a whole tensor, at every thread count.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops._library import ops
from torch_normops._norm_steps import Options
from torch_normops._ops._description import has_sample_parameters


class Affine:
    """For ``standardized`` values, with parameters along their ``dims``."""

    def __init__(self, standardized: Tensor, dims: Sequence[int], options: Options) -> None:
        self._options = options
        self._is_per_sample = 0 not in dims and has_sample_parameters(options._asdict(), len(dims))
        # The kernel takes [N, C, *]. Rows go in as the pixels of one channels-last sample.
        are_images = dims[0] == 1 and dims[-1] < standardized.dim() - 1
        self._has_samples = self._is_per_sample or are_images
        self._dims = [dim + (not self._has_samples) for dim in dims]
        self._channel_dims = list(range(1, 1 + len(dims)))
        self._shape = [standardized.size(dim) for dim in dims]
        self._input = self._to_channels(standardized)

    def forward(self) -> Tensor:
        statistics = self._unit_statistics(torch.sym_max(self._input.size(1), 1))
        output = ops.apply_instance_norm(self._input, *statistics, **self._kernel_options())
        return self._from_channels(output)

    def backward(self, grad_output: Tensor, wanted: Sequence[bool]) -> list[Any]:
        """The gradients of the standardized values, the weight and the bias, or None.

        They are not yet rounded, and the last two are flat for each sample.
        """
        grad, *sums = ops._group_norm_backward(
            self._to_channels(grad_output.to(self._input.dtype)),
            *(None, None, *self._unit_statistics(1), self._input, 1),
            output_mask=wanted,
            statistics_given=True,
            **self._kernel_options(),
        )
        return [grad if grad is None else self._from_channels(grad), *sums]

    def _to_channels(self, shard: Tensor) -> Tensor:
        samples = shard if self._has_samples else shard[None]
        return samples.movedim(self._dims, self._channel_dims).flatten(1, len(self._dims))

    def _from_channels(self, channels: Tensor) -> Tensor:
        samples = channels.unflatten(1, self._shape).movedim(self._channel_dims, self._dims)
        return samples if self._has_samples else samples[0]

    def _unit_statistics(self, groups: int) -> tuple[Tensor, Tensor]:
        mean = self._input.new_zeros(self._input.size(0), groups)
        return mean, mean + 1

    def _kernel_options(self) -> dict[str, Any]:
        shape = [self._input.size(0)] * self._is_per_sample + [math.prod(self._shape)]
        weight, bias = (
            p if p is None else p.to(self._input.dtype).reshape(shape) for p in self._options[:2]
        )
        return self._options._replace(weight=weight, bias=bias, eps=0.0)._asdict()
