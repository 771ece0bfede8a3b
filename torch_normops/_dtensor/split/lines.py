"""Lines that are split between ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_normops._dtensor.shards import Layout
from torch_normops._dtensor.split.ranks import Ranks
from torch_normops._library import ops


@dataclass(frozen=True)
class SplitLines:
    """A tensor of per-line numbers has size 1 in ``dims``, so it broadcasts against a shard."""

    whole: Layout
    ranks: Ranks
    dims: Sequence[int]  # those of a shard that its lines run along
    count: int  # of a whole line's elements

    def shape_of(self, shard: Tensor) -> list[int]:
        """That of its per-line numbers."""
        return [1 if dim in self.dims else size for dim, size in enumerate(shard.shape)]

    def fold(
        self, reduce: Callable[..., Any], shard: Tensor, if_empty: Sequence[float]
    ) -> list[Tensor]:
        """The results of one of our reductions for this rank's part of each line."""
        if shard.numel() == 0:
            return [shard.new_full(self.shape_of(shard), value) for value in if_empty]
        results = reduce(shard, self.dims, keepdim=True)
        return [results] if isinstance(results, Tensor) else list(results)

    def share_of(self, shard: Tensor) -> float:
        """How much of each line this rank holds."""
        return math.prod(shard.size(dim) for dim in self.dims) / self.count

    def means(self, *shards: Tensor) -> list[Tensor]:
        """Over whole lines, in float64. ``Tensor.mean``'s bits would depend on the threads."""
        own = (self.fold(ops.var_mean, shard, (0, 0))[1].double() for shard in shards)
        return self.ranks.added(*(mean * self.share_of(shards[0]) for mean in own))

    def sums(self, *shards: Tensor) -> list[Tensor]:
        """Over whole lines, in the shards' dtype."""
        return [(mean * self.count).to(shards[0].dtype) for mean in self.means(*shards)]

    def as_result(self, numbers: Tensor, keepdim: bool) -> Tensor:
        return (numbers if keepdim else numbers.squeeze(tuple(self.dims))).contiguous()
