"""Runs the operators on DTensors, as their rules say. Importing this module registers them.

These are op handlers, since ``register_sharding`` cannot change ``num_groups`` for a shard, takes
an in-place op to return its input, and leaves lists of dims out of its cache key.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from torch_normops._dtensor.compile_cache import add_rank_to_cache_keys, guard_whole_sizes
from torch_normops._dtensor.rules import RULES, Sharding, follow
from torch_normops._dtensor.shards import Layout
from torch_normops._dtensor.split import SPLIT_OPERATORS
from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._dtensor.split.ranks import Ranks
from torch_normops._ops import OPERATORS
from torch_normops._ops._description import Arguments, Operator, Role


@torch.no_grad()  # autograd has recorded the op already
def _handle(operator: Operator, op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Any:
    arguments = _on_one_mesh(op, operator.bind(args, kwargs))
    # Before any communication, so that bad arguments raise the same error on every rank.
    templates = _global_results(op, arguments)

    sharding = RULES[operator.lines](operator, arguments)
    first = arguments[operator.leader]
    kept = follow(first.placements, sharding.dims[operator.tensors[operator.leader]])
    leader = sharding.leader or Layout(first.device_mesh, kept, first.shape)
    if is_fake(first):
        leader = _without_empty_parts(leader, sharding.split)
    if leader.mesh.get_coordinate() is None:  # this rank holds no part of the tensors
        empty = partial(first.to_local().new_empty, 0)
        shards = [None if like is None else empty(dtype=like.dtype) for like in templates]
    else:
        shards = _run_on_shards(operator, arguments, sharding, leader)

    def wrap(shard: Tensor | None, like: Tensor, role: Role) -> DTensor | None:
        if shard is None:  # a result that is not wanted
            return None
        merged = () if role is Role.FULL else sharding.split
        summed = [dim for dim in range(len(leader.shape)) if dim not in merged]
        # A single number is replicated, whatever its role.
        placements = follow(leader.placements, sharding.dims[role], summed) if like.dim() else None
        return DTensor.from_local(
            shard, leader.mesh, placements, shape=like.shape, stride=like.stride()
        )

    results = tuple(map(wrap, shards, templates, operator.results))
    if is_fake(first):
        guard_whole_sizes()  # last, since the steps above may have fixed a dynamic size
    return results[0] if len(results) == 1 else results or None


def _without_empty_parts(leader: Layout, dims: Sequence[int]) -> Layout:
    """Gathers those that leave a rank nothing. Its compiler would move or drop its collectives."""
    gathered = leader.cuts([dim for dim in dims if leader.leaves_a_rank_empty(dim)])
    placements = [Replicate() if d in gathered else p for d, p in enumerate(leader.placements)]
    return leader._replace(placements=placements)


def _run_on_shards(
    operator: Operator, arguments: Arguments, sharding: Sharding, leader: Layout
) -> list[Any]:
    op = operator.op
    written = {a.name: arguments[a.name] for a in op._schema.arguments if a.is_write}
    for name, tensor in written.items():
        if any(placement.is_partial() for placement in tensor.placements):
            raise RuntimeError(f"{op}: {name} must not be Partial, but got {tensor.placements}")
    moved = {
        name: _redistributed(arguments[name], follow(leader.placements, sharding.dims[role]))
        for name, role in operator.tensors.items()
        if arguments[name] is not None
    }
    for name, tensor in written.items():
        if moved[name] is not tensor:  # torch 2.11 leaves the padding of uneven shards in it
            moved[name] = cast(DTensor, moved[name].clone())
    local = {name: tensor.to_local() for name, tensor in moved.items()}
    run = _for_shards(operator, leader, sharding.split)
    results = run(**arguments | local | sharding.local_arguments)
    for name, tensor in written.items():
        if moved[name] is not tensor:
            tensor.to_local().copy_(_redistributed(moved[name], tensor.placements).to_local())
    return _as_list(results)


def _for_shards(operator: Operator, leader: Layout, dims: Sequence[int]) -> Callable[..., Any]:
    """The op itself, unless the lines along ``dims`` are split between ranks."""
    groups = [leader.mesh.get_group(mesh_dim) for mesh_dim in leader.cuts(dims)]
    if not groups or (count := math.prod(leader.shape[dim] for dim in dims)) == 0:
        return operator.op
    ranks = Ranks([group.group_name for group in groups], [group.size() for group in groups])
    return partial(SPLIT_OPERATORS[operator.name], SplitLines(leader, ranks, dims, count))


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
    return [results] if isinstance(results, Tensor) else list(results or ())


def _redistributed(tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    if tensor.placements == placements:
        return tensor
    # Torch 2.11 cannot redistribute a tensor that requires grad while grad is disabled.
    return cast(DTensor, tensor.detach()).redistribute(placements=placements)


add_rank_to_cache_keys()
for _operator in OPERATORS.values():
    DTensor._op_dispatcher._custom_op_handlers[_operator.op] = partial(_handle, _operator)
