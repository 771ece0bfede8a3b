"""Times each workload on the GPU, beside eager PyTorch, torch.compile and a device copy."""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks import markdown, summary
from benchmarks.floor import passes_over_memory
from benchmarks.measure import Trial
from benchmarks.results import FLOOR, OURS, Case, Row, Timing
from benchmarks.timing import timing_of
from benchmarks.workloads import enlarged, read_workloads
from torch_normops import strict
from torch_normops._check.measure import describe_build

ROUNDS = 15
HEAD_START = 2_000_000  # cycles: about a millisecond, in which the host queues a whole pass
COMPILER_BYTES = 5 << 30  # of the card's memory, for each process that compiles


def cache_bytes() -> int:
    return torch.cuda.get_device_properties().L2_cache_size


def cold_timings(calls: Sequence[Callable[[], object]]) -> list[Timing]:
    """The device time of each call. They take turns, and each starts from a cold L2."""
    evict = torch.zeros(cache_bytes(), dtype=torch.int32, device="cuda")

    def once(call: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        evict.max()  # a read leaves no dirty lines to write back
        torch.cuda._sleep(HEAD_START)
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    rounds = [[once(call) for call in calls] for _ in range(1 + ROUNDS)]
    return [timing_of(list(times)) for times in zip(*rounds[1:], strict=True)]


def cases(least_bytes: int) -> list[Case]:
    """Each workload, with its batch enlarged until the input has that many bytes."""
    found = []
    for training, dtype, workload in itertools.product(
        (False, True), ("float32", "bfloat16"), read_workloads()
    ):
        input_bytes = math.prod(workload.shape) * getattr(torch, dtype).itemsize
        if not training or workload.op != "truncated_normal":
            factor = math.ceil(least_bytes / input_bytes)
            found.append(Case(enlarged(workload, factor), dtype, training))
    return found


def compile_peer(case: Case) -> None:
    Trial(case, "cuda").peers(["compile"])
    torch.cuda.empty_cache()


def fill_compiler_cache(all_cases: Sequence[Case], seconds: float) -> None:
    """On every core, since compiling takes far longer than timing."""
    workers = min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // COMPILER_BYTES)
    with multiprocessing.get_context("spawn").Pool(max(workers, 1)) as pool:
        compiling = pool.map_async(compile_peer, all_cases, chunksize=1)
        with contextlib.suppress(multiprocessing.TimeoutError):
            compiling.get(seconds)


@strict()
def measure(case: Case, peer_names: Sequence[str]) -> Row:
    trial = Trial(case, "cuda")
    peers, absences = trial.peers(peer_names)
    source = trial.contest.inputs[0].detach()
    target = torch.empty_like(source)
    copy, *others = cold_timings(
        [lambda: target.copy_(source), trial.ours, *(peer.call for peer in peers.values())]
    )
    passes = passes_over_memory(case.workload.op, case.training)
    timings = dict(zip([OURS, *peers], others, strict=True))
    timings[FLOOR] = Timing(copy.seconds * passes / 2, copy.spread)
    return Row(case, source.nbytes, passes * source.nbytes, trial.error(), timings, absences, {}, 0)


def record(row: Row) -> dict[str, str]:
    ours = row.timings[OURS]
    return {
        "workload": row.case.workload.name,
        "dtype and pass": markdown.dtype_and_pass(row.case),
        "shape": markdown.shape(row.case.workload),
        "us": f"{ours.seconds * 1e6:.1f}",
        "spread": f"{ours.spread:.0%}",
        "GB/s": f"{row.traffic_bytes / ours.seconds / 1e9:.0f}",
        "of a copy": f"{1 / row.over_floor(OURS):.0%}",
        **markdown.speedup_cells(row),
        "result": markdown.verdict(row),
    }


def main() -> int:
    """Returns the exit status: 1 if any result is wrong."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile-seconds", type=float, default=300, help="leave out torch.compile after this long"
    )
    seconds = parser.parse_args().compile_seconds
    deadline = time.monotonic() + seconds
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # each process would start a pool of its own
    sizes = {"At three times the L2 cache": cases(3 * cache_bytes()), "As listed": cases(1)}
    if seconds > 0:
        fill_compiler_cache([*itertools.chain(*sizes.values())], seconds / 2)

    print(f"```\n{describe_build()}\n```\n\nGB/s counts the least traffic that the op needs.")
    all_right = True
    for title, listed in sizes.items():
        rows = [
            measure(case, ["eager", "compile"] if time.monotonic() < deadline else ["eager"])
            for case in listed
        ]
        table = markdown.table([record(row) for row in rows], text_columns=3)
        print(f"\n### {title}\n\n{table}\n\n#{summary.render(rows)}", flush=True)
        all_right &= not any(row.is_wrong for row in rows)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
