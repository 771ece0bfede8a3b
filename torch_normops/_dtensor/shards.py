"""Where this rank's shard lies in the whole tensor, worked out without communication."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.placement_types import _StridedShard

# What all ranks but the first must hold for a pending reduction to give the first one's values.
# The other reductions (avg, min, max) give those if every rank holds them.
_NEUTRAL = {"sum": 0, "product": 1}


class Layout(NamedTuple):
    """How a tensor lies on a mesh. The tensor need not exist."""

    mesh: DeviceMesh
    placements: Sequence[Placement]
    shape: Sequence[int]

    @classmethod
    def of(cls, tensor: DTensor) -> "Layout":
        return cls(tensor.device_mesh, tensor.placements, tensor.shape)

    def cuts(self, dims: Collection[int]) -> list[int]:
        """The dims of the mesh along which any of these is cut in several."""
        return [
            mesh_dim
            for mesh_dim, placement in enumerate(self.placements)
            if getattr(placement, "dim", None) in dims and self.mesh.size(mesh_dim) > 1
        ]

    def leaves_a_rank_empty(self, dim: int) -> bool:
        counts = [self.mesh.size(d) if d in self.cuts([dim]) else 1 for d in range(self.mesh.ndim)]
        ranks = math.prod(counts)
        if ranks == 1 or self.shape[dim] >= ranks**2:  # which leaves a dynamic size dynamic
            return False
        return not all(self.runs(dim, at) for at in itertools.product(*map(range, counts)))

    def runs(self, dim: int, coordinate: Sequence[int] | None = None) -> list[range]:
        """The global indices along ``dim`` that a rank holds, ascending. By default, this one."""
        runs, coordinate = [range(self.shape[dim])], coordinate or self.mesh.get_coordinate() or ()
        for placement, count, index in zip(
            self.placements, self.mesh.shape, coordinate, strict=True
        ):
            if isinstance(placement, Shard | _StridedShard) and placement.dim == dim:
                # A strided shard takes its chunk from each of several equal parts.
                parts = int(placement.split_factor) if isinstance(placement, _StridedShard) else 1
                runs = [
                    run
                    for part in range(parts)
                    for run in _chunk(_chunk(runs, parts, part), count, index)
                ]
        return runs


def boxes(tensor: DTensor) -> Iterator[tuple[Tensor, list[int]]]:
    """Views that make up the local shard, each with the global index of its first element."""
    if tensor.device_mesh.get_coordinate() is None:
        return
    runs = [Layout.of(tensor).runs(dim) for dim in range(tensor.dim())]
    local = tensor.to_local()
    shape = [sum(map(len, along_dim)) for along_dim in runs]
    if list(local.shape) != shape:
        raise RuntimeError(
            f"the local shard of a DTensor of shape {list(tensor.shape)} with placements "
            f"{tensor.placements} must have shape {shape} on this rank, but got {list(local.shape)}"
        )
    for box in itertools.product(*map(_with_local_slices, runs)):
        yield local[tuple(where for where, _ in box)], [run.start for _, run in box]


def global_indices(layout: Layout, dim: int, indices: Tensor) -> Tensor:
    """Where these indices along ``dim`` of the local shard are in the whole tensor."""
    moved = indices
    for where, run in _with_local_slices(layout.runs(dim)):
        moved = moved.where(indices < where.start, indices + (run.start - where.start))
    return moved


def local_indices(layout: Layout, dim: int, indices: Tensor) -> Tensor:
    """The reverse, with -1 for those that another rank holds."""
    moved = indices.new_full(indices.shape, -1)
    for where, run in _with_local_slices(layout.runs(dim)):
        is_here = (indices >= run.start) & (indices < run.stop)
        moved = moved.where(~is_here, indices - (run.start - where.start))
    return moved


def neutral_value(tensor: DTensor) -> int | None:
    """What this rank must hold in place of the tensor's values, if it is ``Partial``."""
    neutral = None
    coordinate = tensor.device_mesh.get_coordinate() or ()
    for placement, index in zip(tensor.placements, coordinate, strict=False):
        if placement.is_partial() and type(placement) is not Partial:
            raise NotImplementedError(f"a DTensor with placement {placement!r} cannot be filled")
        if isinstance(placement, Partial) and index > 0:
            neutral = _NEUTRAL.get(placement.reduce_op, neutral)
    return neutral


def from_first_rank(values: Tensor, like: DTensor) -> Tensor:
    """Broadcasts over the mesh of ``like``."""
    if like.device_mesh.get_coordinate() is None:
        return values
    return distribute_tensor(values, like.device_mesh).to_local()


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """``torch.chunk`` of the runs laid end to end."""
    size = -(-sum(map(len, runs)) // count)
    start, stop = index * size, (index + 1) * size
    pieces = (
        run[max(start - where.start, 0) : max(stop - where.start, 0)]
        for where, run in _with_local_slices(runs)
    )
    return [piece for piece in pieces if piece]


def _with_local_slices(runs: list[range]) -> list[tuple[slice, range]]:
    stops = itertools.accumulate(map(len, runs))
    return [(slice(stop - len(run), stop), run) for stop, run in zip(stops, runs, strict=True)]
