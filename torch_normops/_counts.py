"""Shows what really ran, from the events of PyTorch's profiler."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from torch_normops._fallback import FALLBACK_EVENT

_OPERATOR_EVENT = "normops::"


@dataclass(repr=False)
class CallCounts:
    """Filled when the block of ``count_calls`` ends."""

    calls: Counter[str] = field(default_factory=Counter)
    """By the name of the operator."""
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the function or the module's class, and what it had no kernel for."""

    def __repr__(self) -> str:
        lines = [f"{self.calls.total()} ran our kernels, {self.fallbacks.total()} fell back"]
        lines += [f"{count:7} {name}" for name, count in self.calls.most_common()]
        lines += [
            f"{count:7} {name} fell back for {reason}"
            for (name, reason), count in self.fallbacks.most_common()
        ]
        return "\n".join(lines)


@contextmanager
def count_calls() -> Iterator[CallCounts]:
    """Counts the calls of our operators and the fallbacks, in this thread and its backward passes.

    >>> with torch_normops.count_calls() as counts:
    ...     _ = torch_normops.functional.softmax(torch.zeros(2), 0)
    >>> counts
    1 ran our kernels, 0 fell back
          1 softmax
    """
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError(
            "count_calls uses PyTorch's profiler, which is running already. "
            "Look for 'normops' among its events instead"
        )
    counts = CallCounts()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    for event in profile.kineto_results.events():
        name = event.name()
        if name.startswith(_OPERATOR_EVENT):
            counts.calls[name.removeprefix(_OPERATOR_EVENT)] += 1
        elif name.startswith(FALLBACK_EVENT):
            function, _, reason = name.removeprefix(FALLBACK_EVENT).partition(": ")
            counts.fallbacks[function, reason] += 1
