"""The dims along which an operator can run on shards, without gathering them.

One tensor leads: the first, unless a rule names another. A rule says where each dim of that one
which may stay sharded is found in a tensor of each role.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from torch_normops._dims import ascending
from torch_normops._dtensor.shards import Layout
from torch_normops._dtensor.split import SPLIT_OPERATORS
from torch_normops._ops._description import Arguments, Lines, Operator, Role, has_sample_parameters

DimMap = dict[int, int]


@dataclass(frozen=True)
class Sharding:
    """An argument that lacks a sharded dim is replicated.

    A result that lacks one is a partial sum. But where the dim splits lines, the ranks have merged
    all results but the full-size ones.
    """

    dims: dict[Role, DimMap]
    split: Sequence[int] = ()  # the dims which, if they are sharded, split lines between ranks
    local_arguments: Arguments = field(default_factory=dict)  # those that differ for a shard
    leader: Layout | None = None


def follow(
    placements: Sequence[Placement], dims: DimMap, summed: Collection[int] = ()
) -> tuple[Placement, ...]:
    """The placements of a tensor that has the leader's ``dims``, for these of the leader."""

    def moved(placement: Placement) -> Placement:
        if not isinstance(placement, Shard | _StridedShard):
            return Replicate()
        if placement.dim not in dims:
            return Partial() if placement.dim in summed else Replicate()
        if isinstance(placement, _StridedShard):
            return _StridedShard(dims[placement.dim], split_factor=placement.split_factor)
        return Shard(dims[placement.dim])

    return tuple(map(moved, placements))


def _along_dims(operator: Operator, arguments: Arguments) -> Sharding:
    rank = arguments[operator.leader].dim()
    reduced = ascending(operator.name, arguments[operator.dims], rank)
    kept = {dim: dim for dim in range(rank) if dim not in reduced}
    shrunk = kept if arguments.get("keepdim") else {dim: place for place, dim in enumerate(kept)}
    split = reduced if operator.name in SPLIT_OPERATORS else []
    if has_sample_parameters(arguments, len(reduced)):
        by_position = {dim: dim for dim in (0, *split)}
    else:
        by_position = {dim: place for place, dim in enumerate(split)}
    full = kept | {dim: dim for dim in split}
    dims = {Role.FULL: full, Role.PER_LINE: shrunk, Role.PER_POSITION: by_position}
    return Sharding(dims | {Role.PER_CLASS: by_position}, split)


def _channel_shards(input: DTensor, groups: int) -> int:
    """Into how many equal runs of whole groups the channels are cut. 1 if they are not so cut."""
    cuts = [
        (type(placement), count)
        for placement, count in zip(input.placements, input.device_mesh.shape, strict=True)
        if getattr(placement, "dim", None) == 1
    ]
    shards = math.prod(count for _, count in cuts)
    return shards if groups % shards == 0 and all(kind is Shard for kind, _ in cuts) else 1


def _in_groups(operator: Operator, arguments: Arguments) -> Sharding:
    input = arguments[operator.leader]
    groups = arguments.get("num_groups", input.size(1))
    shards = _channel_shards(input, groups)
    by_group, by_channel = ({0: 0, 1: 1}, {1: 0}) if shards > 1 else ({0: 0}, {})
    by_channel = by_group if has_sample_parameters(arguments, 1) else by_channel
    pixels = range(2, input.dim())
    full = by_group | {dim: dim for dim in pixels}
    # With given statistics, no pixel depends on another.
    measures = operator.name in SPLIT_OPERATORS and not arguments.get("statistics_given")
    return Sharding(
        {Role.FULL: full, Role.PER_LINE: by_group, Role.PER_CHANNEL: by_channel},
        pixels if measures and input.size(1) > 0 else (),
        {"num_groups": groups // shards} if "num_groups" in arguments else {},
    )


def _replicated(operator: Operator, arguments: Arguments) -> Sharding:
    return Sharding({role: {} for role in Role})


def _through_logits(operator: Operator, arguments: Arguments) -> Sharding:
    """The linear forms follow the logits that they never build. Classes go before positions."""
    if "linear_weight" not in arguments:  # their sums, which go element by element
        return Sharding({Role.FULL: {dim: dim for dim in range(arguments[operator.leader].dim())}})
    input, matrix = arguments["input"], arguments["linear_weight"]
    by_class = follow(matrix.placements, {0: 1})
    by_position = follow(input.placements, {0: 0})
    placements = [p if c.is_replicate() else c for c, p in zip(by_class, by_position, strict=True)]
    logits = Layout(input.device_mesh, placements, [input.size(0), matrix.size(0)])
    dims = {Role.FULL: {0: 0}, Role.PER_LINE: {0: 0}, Role.PER_CLASS: {1: 0}}
    return Sharding(dims, [1], leader=logits)


RULES: dict[Lines, Callable[[Operator, Arguments], Sharding]] = {
    Lines.DIMS: _along_dims,
    Lines.GROUPS: _in_groups,
    Lines.STREAM: _replicated,
    Lines.WHOLE: _through_logits,
}
