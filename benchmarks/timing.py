"""Times contestants in turns, and keeps their thread pools out of each other's way."""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.results import Timing
from torch_normops._check.measure import sample_interleaved

TORCH_POOL = "torch"

_THREADS = Path("/proc/self/task")
_LONGEST_SPIN = 0.25  # seconds; OMP_WAIT_POLICY=active, for one, spins for minutes
_TRIAL_SECONDS = 0.004  # for each way, when the fastest is chosen


@dataclass(frozen=True)
class Contestant:
    call: Callable[[], object]
    pool: str = TORCH_POOL  # whose threads it runs on


def time_contestants(
    contestants: Sequence[Contestant], seconds: float, rounds: int
) -> list[Timing]:
    """A pool spins between its own calls, as it would in use, but is asleep in another's turn."""
    awake = None

    def before_turn(index: int) -> None:
        nonlocal awake
        if contestants[index].pool != awake:
            wait_for_other_threads()
            awake = contestants[index].pool

    calls = [contestant.call for contestant in contestants]
    return [_timing(times) for times in sample_interleaved(calls, seconds, rounds, before_turn)]


def fastest(ways: Sequence[Contestant]) -> Contestant:
    if len(ways) == 1:
        return ways[0]
    timings = time_contestants(ways, _TRIAL_SECONDS * len(ways), rounds=3)
    return min(zip(ways, timings, strict=True), key=lambda pair: pair[1].seconds)[0]


def wait_for_other_threads() -> None:
    """Returns once they have all gone to sleep."""
    if not _THREADS.is_dir():
        time.sleep(_LONGEST_SPIN / 4)
        return
    own = str(threading.get_native_id())
    others = [thread for thread in _THREADS.iterdir() if thread.name != own]
    deadline = time.monotonic() + _LONGEST_SPIN
    # Polls without sleeping, so that this core's clock does not drop.
    while any(map(_is_running, others)) and time.monotonic() < deadline:
        pass


def _is_running(thread: Path) -> bool:
    try:
        return (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    except OSError:  # it has ended
        return False


def _timing(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, method="inclusive")
    return Timing(median, (high - low) / median)
