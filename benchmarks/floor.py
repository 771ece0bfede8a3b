"""The floor: moving the bytes that an op has to move, and computing nothing."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.workloads import EXTREMA

Call = Callable[[], object]

_LINE = 64  # bytes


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
    read: list[Call] = [x.sum, x.view(torch.int32).max, lambda: x.dot(x)]
    write = [lambda: torch.zeros_like(x), *_streamed("stream_zeros", x)]
    copy = [x.clone, x.neg, *_streamed("stream_copy", x, x)]
    if op == "truncated_normal":
        return [write]
    if op in EXTREMA:
        return [read] if grad is None else [read, write]
    if grad is None:
        return [copy]
    dy = _words(grad)
    return [copy, [lambda: x + dy, *_streamed("stream_sum", x, x, dy)]]


def _words(tensor: Tensor) -> Tensor:
    """The tensor's own memory as float32, for which PyTorch's loops are fastest."""
    words = torch.empty(0, dtype=torch.float32, device=tensor.device)
    return words.set_(tensor.untyped_storage()) if tensor.nbytes >= 4 else words.new_zeros(1)


def _streamed(name: str, like: Tensor, *sources: Tensor) -> list[Call]:
    """A loop of floor.cpp that fills a new tensor, or nothing if there is none to be had."""
    library = _streaming_library() if like.is_cpu and like.nbytes >= _LINE else None
    if library is None:
        return []
    loop, lines = getattr(library, name), ctypes.c_int64(like.nbytes // _LINE)
    arguments = lines, torch.get_num_threads(), *(ctypes.c_void_p(t.data_ptr()) for t in sources)

    def call(_sources: object = sources) -> Tensor:  # the pointers do not keep their memory alive
        out = torch.empty_like(like)
        loop(ctypes.c_void_p(out.data_ptr()), *arguments)
        return out

    return [call]


@cache
def _streaming_library() -> ctypes.CDLL | None:
    """It needs a CPU with AVX, and a compiler with OpenMP."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return None
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-O2", "-mavx", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "floor.so")
        try:
            subprocess.run([*compiler, *flags, source, "-o", library], check=True)
            return ctypes.CDLL(str(library))
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(f"the floor goes without streaming stores: {error}", stacklevel=1)
            return None
