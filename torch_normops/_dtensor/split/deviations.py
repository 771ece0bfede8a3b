"""The mean and variance of split lines, over the whole finite range."""

import math
from functools import partial

import torch
from torch import Tensor

from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._library import ops

_std_mean = partial(ops.std_mean, correction=0.0)


class Deviations:
    """A shard's distances from its lines' means, or from zero, times a power of two for each line.

    The ranks first agree on that scale and on an origin, and then add up their moments around it.
    Merged at once, the rounding of their means would add to the variance. The scale is for a
    magnitude of at least ``floor``, so that it keeps a norm's eps in range too.
    """

    values: Tensor  # in float32, or float64 for float64 input. The caller may overwrite them.
    # For each line, in float64:
    scale: Tensor
    mean_square: Tensor  # of the values
    mean: Tensor  # of the input, if it was centered

    def __init__(self, lines: SplitLines, input: Tensor, centered: bool, floor: float = 0) -> None:
        self._dtype = torch.promote_types(input.dtype, torch.float32)
        self._floor = floor
        if centered:
            self._around_mean(lines, input)
        else:
            ends = lines.ranks.gathered(*lines.fold(ops.aminmax, input, (0, 0)))
            self.scale = self._scale_for(torch.cat(list(ends), -1))
            self.values = input * self.narrowed(self.scale)
            (self.mean_square,) = lines.means(self.values * self.values)

    def _around_mean(self, lines: SplitLines, input: Tensor) -> None:
        spreads, means = lines.ranks.gathered(*lines.fold(_std_mean, input, (0, 0)))
        scale = self._scale_for(torch.cat([spreads, means], -1))
        # The mean of the largest of R shards is within sqrt(R) deviations of the line's.
        origin = means[..., 0].double().nan_to_num(0, 0, 0) * scale
        self.values = torch.addcmul(self.narrowed(-origin), input, self.narrowed(scale))

        spread, mean = (each.double() for each in lines.fold(_std_mean, self.values, (0, 0)))
        share = lines.share_of(input)
        offset, squares = lines.ranks.added(mean * share, (spread * spread + mean * mean) * share)
        self.values.sub_(self.narrowed(offset))
        self.mean = (origin + offset) / scale
        self.mean_square = (squares - offset * offset).clamp_min(0)
        # Any scale fits the zeros of a constant line. At a huge line's own, eps would vanish.
        self.scale = scale.where(self.mean_square != 0, self._scale_for(torch.zeros_like(means)))

    def _scale_for(self, magnitudes: Tensor) -> Tensor:
        tiny = torch.finfo(self._dtype).tiny
        largest = magnitudes.double().abs().amax(-1).nan_to_num(math.inf).clamp_min(self._floor)
        return largest.clamp(tiny, 1 / tiny).log2().floor().neg().exp2()

    def narrowed(self, numbers: Tensor) -> Tensor:
        """Per-line numbers, in the dtype of the values."""
        return numbers.to(self._dtype)

    def variance(self, factor: float = 1) -> Tensor:
        """The input's, times ``factor``. It is infinite if it is out of range."""
        return self.mean_square * factor / self.scale / self.scale

    def divide_(self, shard: Tensor, divisor: Tensor) -> Tensor:
        """By ``divisor / scale``, in two equal steps, since that may itself be out of range."""
        step = self.narrowed(self.scale.sqrt() / divisor.sqrt())
        return shard.mul_(step).mul_(step)
