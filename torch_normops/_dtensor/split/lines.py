"""Lines that are split between ranks. All that the ranks tell each other goes through here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from torch_normops._library import ops


@dataclass(frozen=True)
class SplitLines:
    """A tensor of per-line numbers has size 1 in ``dims``, so it broadcasts against a shard."""

    whole: DTensor
    cuts: Sequence[int]  # the dims of the mesh along which the lines are split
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

    def gathered(self, *numbers: Tensor) -> Sequence[Tensor]:
        """Each with a new last dim, for the ranks. The first of them has the largest shard."""
        if not numbers:
            return ()
        mesh = self.whole.device_mesh
        placements = [Shard(0) if dim in self.cuts else Replicate() for dim in range(mesh.ndim)]
        by_rank = DTensor.from_local(torch.stack(numbers)[None], mesh, placements).full_tensor()
        return by_rank.movedim(0, -1).contiguous().unbind()

    def added(self, *numbers: Tensor) -> list[Tensor]:
        """Over the ranks, in their order. That of an all-reduce would be up to the backend."""
        return [sum(each.unbind(-1)[1:], each[..., 0]) for each in self.gathered(*numbers)]

    def share_of(self, shard: Tensor) -> float:
        """How much of each line this rank holds."""
        return math.prod(shard.size(dim) for dim in self.dims) / self.count

    def means(self, *shards: Tensor) -> list[Tensor]:
        """Over whole lines, in float64. ``Tensor.mean``'s bits would depend on the threads."""
        own = (self.fold(ops.var_mean, shard, (0, 0))[1].double() for shard in shards)
        return self.added(*(mean * self.share_of(shards[0]) for mean in own))

    def sums(self, *shards: Tensor) -> list[Tensor]:
        """Over whole lines, in the shards' dtype."""
        return [(mean * self.count).to(shards[0].dtype) for mean in self.means(*shards)]

    def as_result(self, numbers: Tensor, keepdim: bool) -> Tensor:
        return (numbers if keepdim else numbers.squeeze(tuple(self.dims))).contiguous()
