"""The mean, variance and standardized values of rows, in ATen ops, over the whole finite range."""

import math

import torch
from torch import Tensor

from torch_normops._layout import surely


class Moments:
    """Of float32 or float64 rows along the last dim.

    Each row is first moved next to zero and scaled by a power of two. The results do not depend on
    either, so their gradients also survive PyTorch's own decompositions, which drop ``detach``.
    """

    def __init__(self, rows: Tensor) -> None:
        values = rows.detach()
        if surely(rows.size(-1) == 0):
            low = high = values.mean(-1, keepdim=True)  # NaN
        else:
            low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        # The point of the row's range that is nearest to zero. Subtracting it cannot overflow, and
        # leaves exact zeros of a constant row.
        origin = low.clamp_min(0) + high.clamp_max(0)
        self._origin = origin.masked_fill(origin.isinf(), 0)
        self._moved = rows - self._origin
        self._exponent = _exponent_of(torch.maximum(high - self._origin, self._origin - low))

    def standardized(self, eps: float) -> Tensor:
        """``(row - mean) / sqrt(variance + eps)``, also where the variance is out of range."""
        scaled, scaled_eps = _in_range(self._moved, self._exponent, eps)
        return _over_root_mean_square(scaled - scaled.mean(-1, keepdim=True), scaled_eps)

    def deviation(self, share: float) -> Tensor:
        """``sqrt(variance / share)`` without the last dim. Its gradient is 0 where it is."""
        scale = torch.pow(2.0, self._exponent)
        scaled = self._moved / scale
        variance = (scaled - scaled.mean(-1, keepdim=True)).square().mean(-1, keepdim=True) / share
        root = variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)
        return (root * scale).squeeze(-1)

    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        """Without the last dim. The variance is biased, and is infinite if it is out of range.

        Its gradient overflows once the incoming one times a deviation is a quarter of the range.
        """
        # The backward pass multiplies by the scale twice before it divides, so this one is mild.
        # Dividing each term by the count keeps the sums in range.
        scale, count = torch.pow(2.0, self._exponent.clamp(-16, 2)), self._moved.size(-1)
        scaled = self._moved / scale
        mean = (scaled / count).sum(-1, keepdim=True)
        centered = scaled - mean
        variance = (centered * (centered / count)).sum(-1, keepdim=True)
        return (mean * scale + self._origin).squeeze(-1), (variance * scale * scale).squeeze(-1)


def rms_normalized(rows: Tensor, eps: float) -> Tensor:
    """``row / sqrt(mean(row**2) + eps)``, also where the squares are out of range."""
    if surely(rows.size(-1) == 0):
        return rows
    exponent = _exponent_of(rows.detach().abs().amax(-1, keepdim=True))
    return _over_root_mean_square(*_in_range(rows, exponent, eps))


def _exponent_limit(dtype: torch.dtype) -> float:
    return -math.log2(torch.finfo(dtype).tiny)


def _exponent_of(peak: Tensor) -> Tensor:
    limit = _exponent_limit(peak.dtype)
    return peak.clamp_min(torch.finfo(peak.dtype).tiny).log2().floor().clamp(-limit, limit)


def _in_range(rows: Tensor, exponent: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The rows over a power of two, and eps over its square."""
    # The scale is no less than about sqrt(eps), so that the scaled eps cannot overflow.
    half_log, limit = math.log2(abs(eps)) / 2 if eps else -math.inf, _exponent_limit(rows.dtype)
    least = round(min(max(half_log, -limit), limit))
    exponent = exponent.clamp_min(least)
    # As a tensor, it also survives ONNX's optimizer, which drops an addend of 1e-8 or less.
    scaled_eps = torch.pow(4.0, least - exponent) * math.ldexp(eps, -2 * least)
    return rows / torch.pow(2.0, exponent), scaled_eps


def _over_root_mean_square(rows: Tensor, eps: Tensor) -> Tensor:
    return rows / ((rows * rows).mean(-1, keepdim=True) + eps).sqrt()
