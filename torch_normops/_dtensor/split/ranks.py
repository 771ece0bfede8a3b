"""The ranks that share some lines. All that they tell each other goes through here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_normops._dtensor.split.all_gather import all_gather


class Ranks(NamedTuple):
    """Names and numbers, so that an operator can take them as arguments."""

    groups: Sequence[str]  # for each dim of the mesh that splits the lines
    sizes: Sequence[int]

    def gathered(self, *numbers: Tensor) -> Sequence[Tensor]:
        """Each with a new last dim, for the ranks. The first of them has the largest shard."""
        if not numbers:
            return ()
        by_rank = torch.stack(numbers)[None].contiguous()
        for group, size in zip(self.groups, self.sizes, strict=True):
            by_rank = all_gather(by_rank, size, group)
        return by_rank.movedim(0, -1).contiguous().unbind()

    def added(self, *numbers: Tensor | None) -> list[Any]:
        """In float64, in the order of the ranks. That of an all-reduce is up to the backend."""
        parts = self.gathered(*(each.double() for each in numbers if each is not None))
        totals = (sum(each.unbind(-1)[1:], each[..., 0]) for each in parts)
        return [each if each is None else next(totals) for each in numbers]
