"""Runs the operators on DTensors, as their rules say. Importing this module registers them.

These are op handlers, since ``register_sharding`` cannot change ``num_groups`` for a shard, takes
an in-place op to return its input, and leaves lists of dims out of its cache key.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from torch_normops._dtensor.rules import RULES, Arguments, DimMap, Sharding
from torch_normops._library import ops


@torch.no_grad()  # autograd has recorded the op already
def _handle(
    rule: Callable[[Arguments], Sharding], op: OpOverload, args: Sequence[Any], kwargs: Arguments
) -> Any:
    arguments = _bind(op, args, kwargs)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    arguments |= (distributed := _on_one_mesh(op, tensors))
    # Before any communication, so that bad arguments raise the same error on every rank.
    templates = _global_results(op, arguments)

    sharding = rule(arguments)
    leader = distributed[sharding.leader]
    mesh = leader.device_mesh
    kept = _follow(leader.placements, sharding.inputs[sharding.leader], Replicate())
    if op._schema.is_mutable and any(placement.is_partial() for placement in leader.placements):
        raise RuntimeError(f"{op}: input must not be Partial, but got {leader.placements}")

    if mesh.get_coordinate() is None:  # this rank holds no part of the tensors
        results = [
            None if t is None else leader.to_local().new_empty(0, dtype=t.dtype) for t in templates
        ]
    else:
        moved = {
            name: _redistributed(tensor, _follow(kept, sharding.inputs[name], Replicate()))
            for name, tensor in distributed.items()
        }
        local = {name: tensor.to_local() for name, tensor in moved.items()}
        results = _as_list(op(**arguments | local | sharding.local_arguments))
        if op._schema.is_mutable and moved[sharding.leader] is not leader:
            written = _redistributed(moved[sharding.leader], leader.placements)
            leader.to_local().copy_(written.to_local())

    wrapped = tuple(
        None
        if result is None
        else DTensor.from_local(
            result, mesh, _follow(kept, dims, Partial()), shape=like.shape, stride=like.stride()
        )
        for result, like, dims in zip(results, templates, sharding.outputs, strict=True)
    )
    return wrapped[0] if len(wrapped) == 1 else wrapped


def _bind(op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _on_one_mesh(op: OpOverload, tensors: dict[str, Tensor]) -> dict[str, DTensor]:
    mesh = next(tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor))
    distributed = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            if not DTensor._op_dispatcher._allow_implicit_replication:
                raise RuntimeError(
                    f"{op}: {name} must be a DTensor like the others, but got a plain tensor"
                )
            tensor = DTensor.from_local(tensor, mesh)
        if tensor.device_mesh != mesh:
            raise RuntimeError(f"{op}: {name} must be on {mesh}, but got {tensor.device_mesh}")
        distributed[name] = tensor
    return distributed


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
    placements: Sequence[Placement], dims: DimMap, if_missing: Placement
) -> tuple[Placement, ...]:
    """The placements of a tensor that has the leader's ``dims``, for these of the leader."""

    def follow(placement: Placement) -> Placement:
        if not isinstance(placement, Shard | _StridedShard):
            return Replicate()
        if placement.dim not in dims:
            return if_missing
        if isinstance(placement, _StridedShard):
            return _StridedShard(dims[placement.dim], split_factor=placement.split_factor)
        return Shard(dims[placement.dim])

    return tuple(map(follow, placements))


def _redistributed(tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    if tensor.placements == placements:
        return tensor
    # Torch 2.11 cannot redistribute a tensor that requires grad while grad is disabled.
    return tensor.detach().redistribute(placements=placements)


for _name, _rule in RULES.items():
    DTensor._op_dispatcher._custom_op_handlers[getattr(ops, _name).default] = partial(
        _handle, _rule
    )
