"""What the GPU's benchmark and its sweep have in common: their cases, options and clock."""

import argparse
import math
import timeit
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.chain import Call
from benchmarks.results import PASSES, Case, Timing
from benchmarks.timing import timing_of
from benchmarks.workloads import STANDARD, cases_of, enlarged, named, read_workloads
from torch_normops._check.measure import sample_interleaved

LISTED, LARGE = "as listed", "at three times the L2 cache"
_CYCLES_PER_SECOND = 2e9  # of a multiprocessor, about
_MARGIN = 3  # how much longer the host may take to queue a call than it did in the trial


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workloads", type=Path, default=STANDARD, help="a CSV file")
    parser.add_argument("--only", nargs="+", default=[], help="the workloads or ops to time")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--forward", action="store_true", help="leave out the backward pass")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the run without a GPU")
    return parser


def cases_by_size(options: argparse.Namespace) -> dict[str, list[Case]]:
    chosen = named(read_workloads(options.workloads), options.only)
    listed = cases_of(chosen, options.dtypes, ["forward"] if options.forward else PASSES)
    if options.device == "cpu":
        return {LISTED: listed}
    return {LISTED: listed, LARGE: [_with_bytes(case, 3 * _cache_bytes()) for case in listed]}


def _with_bytes(case: Case, least: int) -> Case:
    size = math.prod(case.workload.shape) * getattr(torch, case.dtype).itemsize
    return Case(enlarged(case.workload, math.ceil(least / size)), case.dtype, case.training)


def timings_on_device(calls: Sequence[Call], device: str, rounds: int) -> list[Timing]:
    """Without the host's overhead. The calls take turns, and each starts from a cold L2 cache."""
    if device == "cpu":
        return timings_with_host(calls, 0, 2)
    head_start = _MARGIN * max(min(timeit.repeat(call, number=1, repeat=3)) for call in calls)

    def queue(call: Call) -> list[torch.cuda.Event]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _larger_than_the_cache().max()  # a read leaves no dirty lines to write back
        # Meanwhile the host queues the whole call, so that no kernel has to wait for it.
        torch.cuda._sleep(int(head_start * _CYCLES_PER_SECOND))
        start.record()
        call()
        end.record()
        return [start, end]

    events = [[queue(call) for call in calls] for _ in range(rounds)]
    torch.cuda.synchronize()
    return [
        timing_of([start.elapsed_time(end) / 1e3 for start, end in of_call])
        for of_call in zip(*events, strict=True)
    ]


def timings_with_host(calls: Sequence[Call], seconds: float, rounds: int) -> list[Timing]:
    """Each call is repeated without a pause, so the slower of host and device sets its time."""
    return [timing_of(times) for times in sample_interleaved(calls, seconds, rounds)]


def _cache_bytes() -> int:
    return torch.cuda.get_device_properties().L2_cache_size


@cache
def _larger_than_the_cache() -> Tensor:
    return torch.zeros(_cache_bytes(), dtype=torch.int32, device="cuda")
