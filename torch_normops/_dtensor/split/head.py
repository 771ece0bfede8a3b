"""The linear forms, for a weight whose classes are split between ranks.

The ranks merge their results for each chunk while its logits are at hand. That loop is again an
operator, so that no tracer unrolls it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_normops._dtensor.split import log_probs
from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._dtensor.split.ranks import Ranks
from torch_normops._library import ops
from torch_normops._linear.head import Head
from torch_normops._linear.operators import KERNELS
from torch_normops._logits import LineResults

_library = torch.library.Library("normops_dtensor", "FRAGMENT")


@dataclass(frozen=True, kw_only=True)
class _SplitHead(Head):
    """Its targets are this rank's own."""

    ranks: Ranks
    classes: int  # on all ranks

    def measure(self, logits: Tensor, target: Tensor) -> LineResults:
        options = self.temperature, self.softcap, self.entropy, self.total, self.weight
        return log_probs.measure(self.ranks, logits, target, [1], *options)

    def all_weights(self) -> Tensor | int:
        if self.weight is None:
            return self.classes
        own = self.weight.new_zeros((), dtype=torch.float64)
        own += log_probs.own_weights(len(self.weight), self.weight)
        return self.ranks.added(own)[0].to(self.wide)

    def _chunk_rows(self, low_bytes: int) -> int:
        """Every rank must take the same chunks. These suit the largest shard, trained or frozen."""
        shape = -(-self.classes // math.prod(self.ranks.sizes)), self.input.size(1)
        largest = replace(self, linear_weight=self.input.new_empty(()).expand(shape))
        most_low_bytes = math.prod(shape) if self.input.element_size() == 2 else 0
        return min(Head._chunk_rows(largest, size) for size in (0, most_low_bytes))


def _define(name: str) -> Callable[..., Any]:
    """The operator ``name`` for a shard, with three more arguments in front."""
    whole = getattr(ops, name).default

    def kernel(groups: list[str], sizes: list[int], classes: int, *arguments: Any) -> Any:
        head = partial(_SplitHead, ranks=Ranks(groups, sizes), classes=classes)
        return KERNELS[name](*arguments, head_from=head)

    signature = str(whole._schema).partition("(")[2]
    _library.define(f"{name}(str[] groups, int[] sizes, SymInt classes, {signature}")
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"normops_dtensor::{name}", lambda *arguments: whole(*arguments[3:]), lib=_library
    )
    return getattr(torch.ops.normops_dtensor, name).default


def _run(op: Any, lines: SplitLines, target: Tensor, ignore_index: int, **given: Any) -> Any:
    target = log_probs.checked_targets(target, lines.count, ignore_index)
    own = log_probs.own_targets(lines, target, ignore_index)
    return op(*lines.ranks, lines.count, target=own, ignore_index=log_probs.IGNORED, **given)


SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    name: partial(_run, _define(name)) for name in KERNELS
}
