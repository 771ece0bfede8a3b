"""The ``dim`` argument, as the operators and the fallbacks need it."""

from collections.abc import Sequence

from torch import Tensor

Dims = int | Sequence[int]


def is_several(dim: object) -> bool:
    return isinstance(dim, (tuple, list))


def as_list(dim: Dims | None) -> list[int] | None:
    """None and () mean every dim. A bare int that Dynamo made dynamic would not match int[1]."""
    if isinstance(dim, (tuple, list)):
        return list(dim) or None
    return None if dim is None else [dim]  # type: ignore[list-item]


def ascending(function: str, dim: Dims | None, rank: int) -> list[int]:
    """The dims counted from the front, in ascending order. Rank 0 has dim 0."""
    extent = max(rank, 1)
    dims = as_list(dim) or list(range(extent))
    if not all(-extent <= d < extent for d in dims):
        raise IndexError(
            f"{function}: dim must be in [{-extent}, {extent - 1}] "
            f"for a tensor of rank {rank}, but got {dim}"
        )
    wrapped = sorted(d % extent for d in dims)
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"{function}: dim must name each dim once, but got {dim}")
    return wrapped


def last_dims(count: int, rank: int) -> list[int]:
    return list(range(max(rank, 1) - count, max(rank, 1)))


def moved_last(input: Tensor, dims: list[int]) -> Tensor:
    return input.movedim(dims, last_dims(len(dims), input.dim()))
