"""Runs the operators on DTensors, as their rules say. Importing this module registers them.

These are op handlers, since ``register_sharding`` cannot change ``num_groups`` for a shard, takes
an in-place op to return its input, and leaves lists of dims out of its cache key.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from torch_normops._dtensor.rules import RULES, DimMap, Sharding
from torch_normops._dtensor.split import SPLIT_OPERATORS
from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._ops import OPERATORS
from torch_normops._ops._description import Arguments, Operator, Role


@torch.no_grad()  # autograd has recorded the op already
def _handle(operator: Operator, op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Any:
    arguments = _on_one_mesh(op, operator.bind(args, kwargs))
    # Before any communication, so that bad arguments raise the same error on every rank.
    templates = _global_results(op, arguments)

    sharding = RULES[operator.lines](operator, arguments)
    leader = arguments[operator.leader]
    kept = _follow(leader.placements, sharding.dims[operator.tensors[operator.leader]])
    if leader.device_mesh.get_coordinate() is None:  # this rank holds no part of the tensors
        empty = partial(leader.to_local().new_empty, 0)
        shards = [None if like is None else empty(dtype=like.dtype) for like in templates]
    else:
        shards = _run_on_shards(operator, arguments, sharding, kept)

    not_split = set(range(leader.dim())) - set(sharding.split)

    def wrap(shard: Tensor | None, like: Tensor, role: Role) -> DTensor | None:
        if shard is None:  # a gradient that is not wanted
            return None
        placements = _follow(kept, sharding.dims[role], summed=not_split)
        return DTensor.from_local(
            shard, leader.device_mesh, placements, shape=like.shape, stride=like.stride()
        )

    results = tuple(map(wrap, shards, templates, operator.results))
    return results[0] if len(results) == 1 else results


def _run_on_shards(
    operator: Operator, arguments: Arguments, sharding: Sharding, kept: Sequence[Placement]
) -> list[Any]:
    """``kept`` is how the leader is sharded while the op runs."""
    op, leader = operator.op, arguments[operator.leader]
    if op._schema.is_mutable and any(placement.is_partial() for placement in leader.placements):
        raise RuntimeError(f"{op}: input must not be Partial, but got {leader.placements}")
    moved = {
        name: _redistributed(arguments[name], _follow(kept, sharding.dims[role]))
        for name, role in operator.tensors.items()
        if arguments[name] is not None
    }
    local = {name: tensor.to_local() for name, tensor in moved.items()}
    run = _for_shards(operator, moved[operator.leader], sharding.split)
    results = run(**arguments | local | sharding.local_arguments)
    if op._schema.is_mutable and moved[operator.leader] is not leader:
        written = _redistributed(moved[operator.leader], leader.placements)
        leader.to_local().copy_(written.to_local())
    return _as_list(results)


def _for_shards(operator: Operator, leader: DTensor, dims: Sequence[int]) -> Callable[..., Any]:
    """The op itself, unless the lines along ``dims`` are split between ranks."""
    cuts = [
        mesh_dim
        for mesh_dim, placement in enumerate(leader.placements)
        if getattr(placement, "dim", None) in dims and leader.device_mesh.size(mesh_dim) > 1
    ]
    if not cuts or (count := math.prod(leader.size(dim) for dim in dims)) == 0:
        return operator.op
    return partial(SPLIT_OPERATORS[operator.name], SplitLines(leader, cuts, dims, count))


def _on_one_mesh(op: OpOverload, arguments: Arguments) -> Arguments:
    """The arguments, with every tensor a DTensor."""
    mesh = next(value.device_mesh for value in arguments.values() if isinstance(value, DTensor))

    def checked(name: str, value: Any) -> Any:
        if isinstance(value, DTensor):
            if value.device_mesh != mesh:
                raise RuntimeError(f"{op}: {name} must be on {mesh}, but got {value.device_mesh}")
        elif isinstance(value, Tensor):
            if not DTensor._op_dispatcher._allow_implicit_replication:
                raise RuntimeError(f"{op}: {name} must be a DTensor too, but got a plain tensor")
            return DTensor.from_local(value, mesh)
        return value

    return {name: checked(name, value) for name, value in arguments.items()}


def _global_results(op: OpOverload, arguments: Arguments) -> list[Any]:
    """Meta tensors like the results for the whole tensors."""
    with disable_proxy_modes_tracing():
        whole = {
            name: torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            for name, value in arguments.items()
            if isinstance(value, Tensor)
        }
        return _as_list(op(**arguments | whole))


def _as_list(results: Any) -> list[Any]:
    return [results] if isinstance(results, Tensor) else list(results)


def _follow(
    placements: Sequence[Placement], dims: DimMap, summed: Collection[int] = ()
) -> tuple[Placement, ...]:
    """The placements of a tensor that has the leader's ``dims``, for these of the leader."""

    def follow(placement: Placement) -> Placement:
        if not isinstance(placement, Shard | _StridedShard):
            return Replicate()
        if placement.dim not in dims:
            return Partial() if placement.dim in summed else Replicate()
        if isinstance(placement, _StridedShard):
            return _StridedShard(dims[placement.dim], split_factor=placement.split_factor)
        return Shard(dims[placement.dim])

    return tuple(map(follow, placements))


def _redistributed(tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    if tensor.placements == placements:
        return tensor
    # Torch 2.11 cannot redistribute a tensor that requires grad while grad is disabled.
    return cast(DTensor, tensor.detach()).redistribute(placements=placements)


for _operator in OPERATORS.values():
    DTensor._op_dispatcher._custom_op_handlers[_operator.op] = partial(_handle, _operator)
