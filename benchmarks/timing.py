"""Times contestants in turns, and keeps their thread pools out of each other's way."""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.results import DISTURBED, Timing
from torch_normops._check.measure import sample_interleaved

TORCH_POOL = "torch"

_THREADS = Path("/proc/self/task")
_LONGEST_SPIN = 0.25  # seconds; OMP_WAIT_POLICY=active, for one, spins for minutes
_ATTEMPTS = 3
_TRIAL_SECONDS = 0.004  # for each way, when the fastest is chosen


@dataclass(frozen=True)
class Contestant:
    call: Callable[[], object]
    pool: str = TORCH_POOL  # whose threads it runs on


def time_contestants(
    contestants: Sequence[Contestant], seconds: float, rounds: int
) -> tuple[list[Timing], float]:
    """Also returns how long our threads waited for a core, as a share of the time taken.

    With a core gone, every parallel call takes about one time slice, and medians do not help. So a
    disturbed attempt is made again, and the calmest counts.
    """
    attempts = []
    for _ in range(_ATTEMPTS if seconds else 1):
        start, waited = time.perf_counter(), _seconds_waited_for_a_core()
        timings = _take_turns(contestants, seconds, rounds)
        share = max(0, _seconds_waited_for_a_core() - waited) / (time.perf_counter() - start)
        attempts.append((timings, share))
        if share <= DISTURBED:
            break
    return min(attempts, key=lambda attempt: attempt[1])


def _take_turns(contestants: Sequence[Contestant], seconds: float, rounds: int) -> list[Timing]:
    """A pool spins between its own calls, as it would in use, but is asleep in another's turn."""
    awake = None

    def before_turn(index: int) -> None:
        nonlocal awake
        if contestants[index].pool != awake:
            wait_for_other_threads()
            awake = contestants[index].pool

    calls = [contestant.call for contestant in contestants]
    return [timing_of(times) for times in sample_interleaved(calls, seconds, rounds, before_turn)]


def fastest(ways: Sequence[Contestant]) -> Contestant:
    if len(ways) == 1:
        return ways[0]
    timings, _ = time_contestants(ways, _TRIAL_SECONDS * len(ways), rounds=3)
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
    return _read(thread / "stat").rpartition(b") ")[2].startswith(b"R")


def _seconds_waited_for_a_core() -> float:
    """By all our threads so far, or 0 if the system does not say."""
    counters = [_read(path).split() for path in _THREADS.glob("*/schedstat")]
    return sum(int(fields[1]) for fields in counters if fields) / 1e9


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # the thread has ended
        return b""


def timing_of(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, method="inclusive")
    return Timing(median, (high - low) / median)
