"""vmap rules. Most make one call, with the batch as one more dim, or as more samples or groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torch_normops._dims import ascending
from torch_normops._ops import OPERATORS
from torch_normops._ops._description import Arguments, Lines, Operator, Role, has_sample_parameters


@dataclass(frozen=True)
class Batched:
    """An argument that differs between the members of the batch, which lie along its dim 0."""

    members: Tensor

    @property
    def ndim(self) -> int:
        return self.members.dim() - 1


def _stacked(argument: Batched | Tensor, size: int) -> Tensor:
    if isinstance(argument, Batched):
        return argument.members
    return argument.expand(size, *argument.shape)


def _like_one_member(argument: Any) -> Any:
    if not isinstance(argument, (Batched, Tensor)):
        return argument
    members = _stacked(argument, 1)
    return torch.empty(members.shape[1:], dtype=members.dtype, device="meta")


def _apply(
    operator: Operator, info: Any, batch_dims: Sequence[Any], *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    marked = [
        Batched(argument.movedim(dim, 0)) if isinstance(dim, int) else argument
        for argument, dim in zip(args, batch_dims, strict=True)
    ]
    arguments = operator.bind(marked, kwargs)
    # This gives the results' shapes, and refuses a mistake in the same words as without vmap.
    expected = operator.op(**{name: _like_one_member(value) for name, value in arguments.items()})
    results = _RULES[operator.lines](operator, info.batch_size, arguments)
    if expected is None:
        return None, None
    if isinstance(expected, Tensor):
        return results.reshape(info.batch_size, *expected.shape), 0
    shaped = tuple(
        None if like is None else result.reshape(info.batch_size, *like.shape)
        for result, like in zip(results, expected, strict=True)
    )
    return shaped, tuple(None if result is None else 0 for result in shaped)


def _given_tensors(operator: Operator, arguments: Arguments) -> Arguments:
    return {name: arguments[name] for name in operator.tensors if arguments[name] is not None}


def _one_by_one(operator: Operator, size: int, arguments: Arguments) -> Any:
    def member(argument: Any, index: int) -> Any:
        if not isinstance(argument, Batched):
            return argument
        return argument.members[index] if size > 0 else argument.members.sum(0)

    calls = (
        {name: member(value, index) for name, value in arguments.items()}
        for index in range(max(size, 1))
    )
    return tree_map(
        lambda *parts: None if parts[0] is None else torch.stack(parts)[:size],
        *(operator.op(**call) for call in calls),
    )


def _along_dims(operator: Operator, size: int, arguments: Arguments) -> Any:
    if Role.PER_CLASS in _separate_roles(operator, arguments):
        return _one_by_one(operator, size, arguments)
    tensors = {
        name: _stacked(tensor, size)
        for name, tensor in _given_tensors(operator, arguments).items()
        if operator.tensors[name] is not Role.PER_CLASS
    }
    rank = tensors[operator.leader].dim() - 1
    if rank == 0:  # the members get a dim to be reduced over
        for name, members in tensors.items():
            if operator.tensors[name] is Role.FULL or arguments.get("keepdim"):
                tensors[name] = members.unsqueeze(1)
    dims = [dim + 1 for dim in ascending(operator.name, arguments[operator.dims], rank)]
    if Role.PER_POSITION in operator.tensors.values():
        return _with_positions(operator, arguments, tensors, dims)
    return operator.op(**arguments | tensors | {operator.dims: dims})


def _separate_roles(operator: Operator, arguments: Arguments) -> list[Role]:
    """Those of the tensors that differ between the members, and of the wanted gradients."""
    batched = [
        role for name, role in operator.tensors.items() if isinstance(arguments[name], Batched)
    ]
    return [*batched, *compress(operator.results, arguments.get("output_mask", ()))]


def _with_positions(
    operator: Operator, arguments: Arguments, stacked: Arguments, dims: list[int]
) -> Any:
    """Members that have parameters, or gradients of those, of their own are a norm's samples."""
    if has_sample_parameters(arguments, len(dims)):
        merged = {name: members.flatten(0, 1) for name, members in stacked.items()}
        return operator.op(**arguments | merged | {operator.dims: [dim - 1 for dim in dims]})
    sizes = enumerate(stacked[operator.leader].shape)
    shape = [size if dim == 0 or dim in dims else 1 for dim, size in sizes]
    are_own = Role.PER_POSITION in _separate_roles(operator, arguments)
    for name, members in stacked.items():
        if operator.tensors[name] is Role.PER_POSITION:
            stacked[name] = (
                members.reshape(shape)
                if are_own
                else arguments[name].reshape([shape[d] for d in dims])
            )
    return operator.op(**arguments | stacked | {operator.dims: dims})


def _as_streams(operator: Operator, size: int, arguments: Arguments) -> Any:
    seeds = {name: _stacked(arguments[name], size) for name in operator.tensors}
    return OPERATORS[operator.batched_as or operator.name].op(**arguments | seeds)


def _in_groups(operator: Operator, size: int, arguments: Arguments) -> Any:
    """Merges the batch into dim 0 of the ``[N, C, *]`` and ``[N, groups]`` tensors.

    If the members have parameters, or gradients of those, of their own, it goes into dim 1 instead:
    B members with G groups each are one input with B * G groups.
    """
    op, roles, input = operator.op, operator.tensors, arguments["input"]
    if op._schema.is_mutable and not isinstance(input, Batched):
        raise RuntimeError(
            f"{op.name()}: under vmap, input must be batched if weight or bias is, "
            f"since it has room for one result only. Call {operator.name.removesuffix('_')}"
        )
    tensors = _given_tensors(operator, arguments)
    are_shared = not has_sample_parameters(arguments, 1)
    are_own = are_shared and Role.PER_CHANNEL in _separate_roles(operator, arguments)
    dim = 1 if are_own and size > 0 else 0  # or no group would be left

    def fold(tensor: Batched | Tensor, role: Role) -> Tensor:
        if role is not Role.PER_CHANNEL or not are_shared:
            return _stacked(tensor, size).movedim(0, dim).flatten(dim, dim + 1)
        if dim == 1:
            return _stacked(tensor, size).flatten()
        return tensor.members.sum(0) if isinstance(tensor, Batched) else tensor  # of no members

    def unfold(result: Any, role: Role) -> Any:
        if result is None:
            return None
        if role is Role.PER_CHANNEL and are_shared:
            return result if dim == 1 else result.expand(size, -1)
        if dim == 0:
            return result
        return result.unflatten(1, (size, result.size(1) // size)).movedim(1, 0)

    folded = {name: fold(tensor, roles[name]) for name, tensor in tensors.items()}
    if dim == 1 and "num_groups" in arguments:
        arguments = arguments | {"num_groups": arguments["num_groups"] * size}
    results = op(**arguments | folded)
    if op._schema.is_mutable:
        # Where folding made a view, this finds the same memory on both sides and does nothing.
        input.members.copy_(unfold(folded["input"], Role.FULL).view_as(input.members))
    if isinstance(results, Tensor):
        return unfold(results, Role.FULL)
    return list(map(unfold, results, operator.results))


# Each takes the batch size and the arguments. A result has the batch outermost, in any shape.
_RULES = {
    Lines.DIMS: _along_dims,
    Lines.GROUPS: _in_groups,
    Lines.STREAM: _as_streams,
    Lines.WHOLE: _one_by_one,
}

for _operator in OPERATORS.values():
    torch.library.register_vmap(_operator.op, partial(_apply, _operator))
