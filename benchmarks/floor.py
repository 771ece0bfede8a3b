"""The floor: moving the bytes that an op has to move, and computing nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.workloads import EXTREMA

Call = Callable[[], object]


def passes_over_memory(op: str, training: bool) -> int:
    """How many tensors of the input's size are read or written, at the least."""
    if op == "truncated_normal":
        return 1
    if op in EXTREMA:
        return 2 if training else 1
    return 5 if training else 2


def floor_steps(op: str, input: Tensor, grad: Tensor | None) -> list[list[Call]]:
    """The steps of the floor, each as the ways of doing it, of which the fastest counts."""
    x = _words(input)
    write: list[Call] = [lambda: torch.empty_like(x).zero_(), lambda: torch.empty_like(x).fill_(1)]
    read: list[Call] = [x.sum, x.view(torch.int32).max, lambda: x.dot(x)]
    copy: list[Call] = [x.clone, x.neg]
    if op == "truncated_normal":
        return [write]
    if op in EXTREMA:
        return [read] if grad is None else [read, write]
    if grad is None:
        return [copy]
    dy = _words(grad)
    return [copy, [lambda: x + dy]]


def _words(tensor: Tensor) -> Tensor:
    """The tensor's own memory as float32, for which PyTorch's loops are fastest."""
    words = torch.empty(0, dtype=torch.float32, device=tensor.device)
    return words.set_(tensor.untyped_storage()) if tensor.nbytes >= 4 else words.new_zeros(1)
