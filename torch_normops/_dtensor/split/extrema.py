"""The extrema of split lines. Only our operators compare values, so their rules hold throughout."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_normops._dtensor.shards import global_indices
from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._library import ops

_LOSERS = {"min": math.inf, "max": -math.inf}


def _values(
    ends: Sequence[str], lines: SplitLines, input: Tensor, keepdim: bool, **_: Any
) -> list[Tensor]:
    own = lines.fold(getattr(ops, "a" + "".join(ends)), input, [_LOSERS[end] for end in ends])
    return [
        lines.as_result(getattr(ops, "a" + end)(values, [-1]), keepdim)
        for end, values in zip(ends, lines.ranks.gathered(*own), strict=True)
    ]


def _with_indices(
    ends: Sequence[str], lines: SplitLines, input: Tensor, keepdim: bool, **_: Any
) -> list[Tensor]:
    if_empty = [number for end in ends for number in (_LOSERS[end], 0)]
    own = lines.fold(getattr(ops, "reduce_" + "".join(ends)), input, if_empty)
    places = [_in_whole_line(lines, input, index) for index in own[1::2]]
    results = []
    for end, values, indices in zip(
        ends, lines.ranks.gathered(*own[::2]), lines.ranks.gathered(*places), strict=True
    ):
        # The first of tied values wins, and over several dims that need not be the first rank's.
        indices, order = indices.sort(-1)
        value, winner = getattr(ops, "reduce_" + end)(values.gather(-1, order), [-1])
        results += [value, indices.gather(-1, winner[..., None])[..., 0]]
    return [lines.as_result(result, keepdim) for result in results]


def _in_whole_line(lines: SplitLines, shard: Tensor, index: Tensor) -> Tensor:
    """From an index that counts row-major over the shard's part of the line."""
    if shard.numel() == 0:  # past the end, so that it loses a tie as well
        return torch.full_like(index, lines.count, dtype=torch.int64)
    total, step = torch.zeros_like(index), 1
    for dim in reversed(lines.dims):
        total += global_indices(lines.whole, dim, index % shard.size(dim)) * step
        index, step = index // shard.size(dim), step * lines.whole.shape[dim]
    return total


def _index(end: str, lines: SplitLines, **arguments: Any) -> Tensor:
    return _with_indices([end], lines, **arguments)[1]


SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    "aminmax": partial(_values, ["min", "max"]),
    "reduce_minmax": partial(_with_indices, ["min", "max"]),
    **{prefix + end: partial(_values, [end]) for prefix in ("a", "_") for end in _LOSERS},
    **{"reduce_" + end: partial(_with_indices, [end]) for end in _LOSERS},
    **{"_arg" + end: partial(_index, end) for end in _LOSERS},
}
