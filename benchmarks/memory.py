"""What one call takes from PyTorch's allocator."""

import itertools
import os
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.results import Memory


def measure_memory(call: Callable[[], object], device: str) -> Memory:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved.update(_storage_sizes([tensor]))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result, peak = peak_memory(call, device)
    return Memory(peak, sum(_storage_sizes(tree_leaves(result)).values()), sum(saved.values()))


def peak_memory(call: Callable[[], object], device: str) -> tuple[object, int]:
    """The call's result, and the most bytes that it held at once."""
    return _with_cuda_peak(call) if device == "cuda" else _with_cpu_peak(call)


def _storage_sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    """By address, so that views of one storage count once."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _with_cpu_peak(call: Callable[[], object]) -> tuple[object, int]:
    """The profiler sees the calling thread, so the other threads' own scratch is left out."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def _with_cuda_peak(call: Callable[[], object]) -> tuple[object, int]:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = call()
    return result, torch.cuda.max_memory_allocated() - before
