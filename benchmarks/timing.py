"""Times contestants in turns, and keeps their thread pools out of each other's way."""

import random
import statistics
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import chain
from benchmarks.chain import TORCH_POOL, Contestant
from benchmarks.environment import read_system_file
from benchmarks.results import DISTURBED, Timing

_THREADS = Path("/proc/self/task")
_LONGEST_SPIN = 0.25  # seconds; OMP_WAIT_POLICY=active, for one, spins for minutes
_ATTEMPTS = 3
_TRIAL_SECONDS = 0.004  # for each way, when the fastest is chosen
_LONG_CALL = 0.02  # seconds: beside this, waking threads and settling the cache cost little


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
    times: list[list[float]] = [[] for _ in contestants]
    threads, awake = torch.get_num_threads(), None
    shuffler = random.Random(0)  # so that none always follows the same one
    try:
        for _ in range(rounds):
            for index in shuffler.sample(range(len(times)), len(times)):
                contestant = contestants[index]
                if contestant.pool != awake:
                    awake = contestant.pool
                    # The producer and the consumer must not wake PyTorch's pool beside another.
                    torch.set_num_threads(threads if awake == TORCH_POOL else 1)
                    wait_for_other_threads()
                if min(times[index], default=0) < _LONG_CALL:
                    chain.sample(contestant)
                times[index].append(_turn(contestant, seconds / rounds / len(times)))
    finally:
        torch.set_num_threads(threads)
    return [timing_of(each) for each in times]


def _turn(contestant: Contestant, seconds: float) -> float:
    deadline = time.perf_counter() + seconds
    samples = [chain.sample(contestant)]
    while time.perf_counter() < deadline:
        samples.append(chain.sample(contestant))
    return chain.net_seconds(samples)


def fastest(ways: Sequence[Contestant]) -> Contestant:
    if len(ways) == 1:
        return ways[0]
    timings = _take_turns(ways, _TRIAL_SECONDS * len(ways), rounds=3)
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
    return read_system_file(thread / "stat").rpartition(") ")[2].startswith("R")


def _seconds_waited_for_a_core() -> float:
    """By all our threads so far, or 0 if the system does not say."""
    counters = [read_system_file(path).split() for path in _THREADS.glob("*/schedstat")]
    return sum(int(fields[1]) for fields in counters if fields) / 1e9


def timing_of(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, method="inclusive")
    return Timing(median, (high - low) / median)
