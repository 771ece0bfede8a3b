"""The dims along which an operator can run on shards, without gathering them.

Its first tensor leads. A rule says where each dim of that one which may stay sharded is found in a
tensor of each role.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch.distributed.tensor import DTensor, Shard

from torch_normops._dims import ascending
from torch_normops._dtensor.split import SPLIT_OPERATORS
from torch_normops._ops._description import Arguments, Lines, Operator, Role, has_sample_parameters

DimMap = dict[int, int]


@dataclass(frozen=True)
class Sharding:
    """An argument that lacks a sharded dim is replicated.

    A result that lacks one is a partial sum, unless the dim splits lines: the ranks have then
    merged it.
    """

    dims: dict[Role, DimMap]
    split: Sequence[int] = ()  # the dims which, if they are sharded, split lines between ranks
    local_arguments: Arguments = field(default_factory=dict)  # those that differ for a shard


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
    return Sharding(dims, split)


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


RULES: dict[Lines, Callable[[Operator, Arguments], Sharding]] = {
    Lines.DIMS: _along_dims,
    Lines.GROUPS: _in_groups,
    Lines.STREAM: _replicated,
}
