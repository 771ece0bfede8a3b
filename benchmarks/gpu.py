"""Times each workload on the GPU, beside eager PyTorch, torch.compile and a device copy."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable

import torch

from benchmarks.errors import CannotRun
from benchmarks.floor import passes_over_memory
from benchmarks.peers import compile_whole
from benchmarks.workloads import enlarged, read_workloads
from torch_normops import strict
from torch_normops._check.measure import describe_build
from torch_normops._check.workloads import Workload

ROUNDS = 15


def cold_seconds(calls: list[Callable[[], object]], cache_bytes: int) -> list[float]:
    """The median device time of each call. They take turns, and each starts from a cold L2."""
    evict = torch.zeros(cache_bytes, dtype=torch.int32, device="cuda")

    def once(call: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # A read leaves no dirty lines to write back, and the pause lets the host get ahead.
        evict.max()
        torch.cuda._sleep(500_000)
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    rounds = [[once(call) for call in calls] for _ in range(1 + ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def compiled(call: Callable[[], object]) -> Callable[[], object] | None:
    """None if it does not compile, as trunc_normal_ may not."""
    try:
        return compile_whole(call)
    except CannotRun:
        return None


def measure(workload: Workload, dtype: torch.dtype, with_compile: bool) -> tuple[str, bool]:
    """A row of the table, and whether our result is right."""
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    input_bytes = math.prod(workload.shape) * dtype.itemsize
    workload = enlarged(workload, math.ceil(3 * cache_bytes / input_bytes))
    contest = workload.contest(dtype, "cuda")
    source = torch.randn(workload.shape, dtype=dtype, device="cuda")
    target = torch.empty_like(source)
    peer = compiled(contest.stock) if with_compile else None
    with strict():
        is_right = contest.error() <= 1
        calls = [contest.ours, lambda: target.copy_(source), contest.stock]
        ours, copy, eager, *inductor = cold_seconds(calls + ([peer] if peer else []), cache_bytes)
    rate = passes_over_memory(workload.op, training=False) * source.nbytes / ours
    cells = [
        workload.name,
        str(dtype).removeprefix("torch."),
        "x".join(map(str, workload.shape)),
        f"{ours * 1e6:.1f}",
        f"{rate / 1e9:.0f}",
        f"{rate / (2 * source.nbytes / copy):.0%}",
        f"{eager / ours:.2f}x",
        f"{inductor[0] / ours:.2f}x" if inductor else "not run",
        "ok" if is_right else "WRONG",
    ]
    return f"| {' | '.join(cells)} |", is_right


def main() -> int:
    """Returns the exit status: 1 if any result is wrong."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile-seconds", type=float, default=120, help="leave out torch.compile after this long"
    )
    deadline = time.monotonic() + parser.parse_args().compile_seconds
    print(f"```\n{describe_build()}\n```\n\nGB/s counts the least traffic that the op needs.\n")
    print(
        "| workload | dtype | shape | us | GB/s | of a copy | over eager | over compile | result |"
    )
    print("|---" * 9 + "|")
    all_right = True
    for dtype in (torch.float32, torch.bfloat16):
        for workload in read_workloads():
            row, is_right = measure(workload, dtype, time.monotonic() < deadline)
            print(row, flush=True)
            all_right &= is_right
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
