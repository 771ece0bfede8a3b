"""Gradients that are summed over chunks, where they will end up."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_normops._library import direct, ops

# Blocks are large enough to hide the cost of a call, and on the CPU small enough to stay in cache.
_BLOCK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 22}


def block_rows(like: Tensor, width: int) -> int:
    return max(_BLOCK_ELEMENTS.get(like.device.type, 1 << 20) // max(width, 1), 1)


class Sums(NamedTuple):
    """A matrix of sums. For a 16-bit result, these are the upper 16 and next 8 bits of a float32.

    Sums in 16 bits would drift with the number of chunks, and in float32 they would take twice the
    result's memory beside it. This takes half.
    """

    high: Tensor
    low: Tensor | None

    @classmethod
    def zeros_for(cls, result: Tensor) -> "Sums":
        if result.element_size() > 2:
            return cls(result.new_zeros(result.shape), None)
        high, low = (result.new_zeros(result.shape, dtype=t) for t in (torch.int16, torch.uint8))
        return cls(high, low)

    def add_product(self, rows: slice, left: Tensor, right: Tensor) -> None:
        if self.low is None:
            self.high[rows].addmm_(left, right)
        else:
            ops._accumulate_.default(self.high[rows], self.low[rows], left @ right)

    def add(self, rows: slice | Tensor, values: Tensor) -> None:
        """A row that is named twice must be given the same values, and gets them once."""
        if self.low is None:
            self.high[rows] += values
        else:
            part = self.high[rows], self.low[rows]
            ops._accumulate_.default(*part, values)
            if isinstance(rows, Tensor):
                self.high[rows], self.low[rows] = part

    def times(self, factor: Tensor, dtype: torch.dtype, overwrites: bool) -> Tensor:
        """The result, which is rounded once. It may take the place of the sums if allowed to."""
        # Tracers and transforms get one expression.
        if torch.compiler.is_compiling() or not direct.is_plain(factor):
            return (_values(*self) * factor).to(dtype)
        if self.low is None:
            return self.high.mul_(factor) if overwrites else self.high * factor
        result = self.high.view(dtype) if overwrites else torch.empty_like(self.high, dtype=dtype)
        rows = block_rows(result, 4 * result.size(1))
        for block, high, low in zip(*(t.split(rows) for t in (result, *self)), strict=True):  # type: ignore[union-attr]
            block.copy_(_values(high, low).mul_(factor))
        return result


def _values(high: Tensor, low: Tensor | None) -> Tensor:
    return high if low is None else (high.int() << 16 | low.int() << 8).view(torch.float32)
