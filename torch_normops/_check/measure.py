"""Checks workloads, times them beside stock PyTorch, and prints the table."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from torch_normops._check.workloads import Workload
from torch_normops._fallback import strict
from torch_normops._library import NO_CUDA, ops

_ROUNDS = 15
_LONG_CALL = 5e-3  # seconds: beside this, waking threads and filling the cache cost little


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    error: float  # as a share of the promised bound
    ours: float  # seconds
    stock: float

    @property
    def is_right(self) -> bool:
        return self.error <= 1

    @property
    def speedup(self) -> float:
        return self.stock / self.ours


def devices() -> list[str]:
    """Those that are present and have kernels."""
    return ["cpu", "cuda"] if NO_CUDA is None and torch.cuda.is_available() else ["cpu"]


def describe_build() -> str:
    cuda = f"no: {NO_CUDA}" if NO_CUDA else "built, but there is no GPU"
    if "cuda" in devices():
        cuda = f"{torch.version.cuda}, {torch.cuda.get_device_name()}"
    return (
        f"torch            {torch.__version__}\n"
        f"instruction set  {ops._cpu_instruction_set()}\n"
        f"threads          {torch.get_num_threads()}\n"
        f"CUDA             {cuda}"
    )


def _seconds_per_call(call: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def sample_interleaved(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    rounds: int = _ROUNDS,
) -> list[list[float]]:
    """The time of each call in each round. They take turns, so all meet the same disturbances."""
    turn = seconds / rounds / len(calls)
    plans = []
    for call in calls:
        once = _seconds_per_call(call, 1)
        if once < _LONG_CALL or once < turn:
            once = min(_seconds_per_call(call, 1) for _ in range(2))
        timed = max(1, round(turn / once))
        # Untimed calls wake the threads, and clear the last turn's data out of the cache.
        plans.append((1 + timed // 8 if once < _LONG_CALL else 0, timed))

    samples: list[list[float]] = [[] for _ in calls]
    shuffler = random.Random(0)  # so that none always follows the same one
    for _ in range(rounds):
        for index in shuffler.sample(range(len(calls)), len(calls)):
            untimed, timed = plans[index]
            if untimed:
                _seconds_per_call(calls[index], untimed)
            samples[index].append(_seconds_per_call(calls[index], timed))
    return samples


def time_interleaved(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The median time of each call, over about ``seconds`` of taking turns."""
    return [statistics.median(times) for times in sample_interleaved(calls, seconds)]


def measure(workload: Workload, dtype: torch.dtype, device: str, seconds: float) -> Measurement:
    contest = workload.contest(dtype, device)
    with strict():
        return Measurement(
            workload, contest.error(), *time_interleaved([contest.ours, contest.stock], seconds)
        )


def report(
    workloads: Iterable[Workload], dtype: torch.dtype, device: str, seconds: float
) -> list[Measurement]:
    """Prints a row as each workload is done, taking about ``seconds`` to time it."""
    row = "{:<26}{:<16}{:>10}{:>10}{:>9}{:>13}  {}".format
    title = f"{device}, {str(dtype).removeprefix('torch.')}"
    print(row(title, "shape", "ours, us", "torch, us", "speedup", "error/bound", "").rstrip())
    results = []
    for workload in workloads:
        result = measure(workload, dtype, device, seconds)
        results.append(result)
        times = f"{result.ours * 1e6:.1f}", f"{result.stock * 1e6:.1f}", f"{result.speedup:.2f}x"
        verdict = f"{result.error:.2f}", "ok" if result.is_right else "WRONG"
        print(row(workload.name, "x".join(map(str, workload.shape)), *times, *verdict), flush=True)
    return results
