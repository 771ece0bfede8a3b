"""Times each workload on the GPU, beside eager PyTorch, torch.compile and a device copy.

Compiling takes far longer than timing. So one process for each core compiles a share of the cases,
and the processes then take turns to time theirs, each alone on the card.
"""

import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import environment, gpu_cases, markdown, results, table
from benchmarks.chain import Call, Contestant
from benchmarks.measure import Trial
from benchmarks.results import FLOOR, OURS, Absence, Case, Row, Run, Timing
from torch_normops import strict
from torch_normops._check.measure import describe_build

ALONE, WITH_HOST = "on the device alone", "with the host's overhead"
_ROUNDS = 15
_HOST_SECONDS = 0.06  # for each case
_WORKER_BYTES = 5 << 30  # of the card's memory
_CASES_AT_ONCE = 4  # that a worker holds
_LINE = "{:<16}{:<32}{:<18}{:>9}{:>7}{:>7}{:>8}{:>9}{:>7}{:>8}  {}".format

_prepared: dict[Case, tuple[Trial, dict[str, Contestant], dict[str, Absence]]] = {}


@strict()
def _prepare(case: Case, device: str, peers: Sequence[str], compile_until: float) -> None:
    trial = Trial(case, device)
    in_time = [name for name in peers if name != "compile" or time.time() < compile_until]
    _prepared[case] = trial, *trial.peers(in_time)
    torch.cuda.empty_cache()


@strict()
def _measure(case: Case, with_host: bool) -> dict[str, Row]:
    trial, peers, absences = _prepared.pop(case)
    source = trial.input.detach()
    target = torch.empty_like(source)
    calls: list[Call] = [lambda: target.copy_(source), trial.ours, *peers.values()]
    clocks = {ALONE: gpu_cases.timings_on_device(calls, trial.device, _ROUNDS)}
    if with_host:
        clocks[WITH_HOST] = gpu_cases.timings_with_host(calls, _HOST_SECONDS, _ROUNDS)
    row = Row(case, source.nbytes, trial.traffic_bytes, trial.error(), {}, absences, {}, 0)
    torch.cuda.empty_cache()

    def by_name(copy: Timing, *others: Timing) -> dict[str, Timing]:
        floor = Timing(copy.seconds * row.traffic_bytes / (2 * row.input_bytes), copy.spread)
        return {FLOOR: floor, **dict(zip([OURS, *peers], others, strict=True))}

    return {clock: replace(row, timings=by_name(*timings)) for clock, timings in clocks.items()}


def _measure_all(
    sized: Sequence[tuple[str, Case]], device: str, peers: Sequence[str], compile_until: float
) -> Iterator[tuple[str, Case, dict[str, Row] | BaseException]]:
    """A case that fails gives its error, and the rest go on."""
    count = 1
    if "compile" in peers and device == "cuda":
        room = torch.cuda.mem_get_info()[0] // _WORKER_BYTES
        count = max(1, min(os.cpu_count() or 1, room, len(sized)))
    # Each worker would start pools of its own.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]
        jobs = zip(sized, itertools.cycle(workers))
        while wave := list(itertools.islice(jobs, count * _CASES_AT_ONCE)):
            prepared = [
                worker.submit(_prepare, case, device, peers, compile_until)
                for (_, case), worker in wave
            ]
            wait(prepared)
            for ((size, case), worker), preparation in zip(wave, prepared, strict=True):
                if error := preparation.exception():
                    yield size, case, error
                else:
                    rows = worker.submit(_measure, case, size == gpu_cases.LISTED)
                    yield size, case, rows.exception() or rows.result()


def _line(rows: dict[str, Row]) -> str:
    def cells(row: Row | None) -> list[str]:
        if row is None:
            return [markdown.NOTHING] * 3
        ratios = (markdown.ratio(row.speedups.get(peer)) for peer in ("eager", "compile"))
        return [f"{row.timings[OURS].seconds * 1e6:.1f}", *ratios]

    row = rows[ALONE]
    microseconds, *ratios = cells(row)
    return _LINE(
        row.case.workload.name,
        markdown.dtype_and_pass(row.case),
        markdown.shape(row.case.workload),
        microseconds,
        f"{1 / row.over_floor():.0%}",
        *ratios,
        *cells(rows.get(WITH_HOST)),
        markdown.verdict(row),
    )


def main() -> int:
    """Returns the exit status: 1 if a case fails or a result is wrong."""
    parser = gpu_cases.parser_for(__doc__)
    parser.add_argument("--peers", nargs="*", default=["eager", "compile"])
    parser.add_argument(
        "--compile-seconds", type=float, default=300, help="leave out torch.compile after this long"
    )
    parser.add_argument("--json", type=Path, help="add each row to this file as it finishes")
    options = parser.parse_args()
    earlier = results.open_for_adding(options.json) if options.json else []
    setup = environment.describe_setup(options.device)
    provenance = environment.describe_provenance()
    sized = [(s, case) for s, cases in gpu_cases.cases_by_size(options).items() for case in cases]

    print(f"```\n{describe_build()}\n")
    print(f"The first time and ratios are {ALONE}, and the second ones {WITH_HOST}.")
    print(_LINE("", "", "", "us", "copy", "eager", "compile", "us", "eager", "compile", ""))
    runs: dict[str, Run] = {}
    deadline = time.time() + options.compile_seconds
    has_failed = False
    for size, case, rows in _measure_all(sized, options.device, options.peers, deadline):
        if isinstance(rows, BaseException):
            print(f"{case.workload.name}, {markdown.dtype_and_pass(case)}: {rows!r}", flush=True)
            has_failed = True
            continue
        print(_line(rows), flush=True)
        for clock, row in rows.items():
            method = f"{size}, {clock}"
            runs.setdefault(method, Run("table", setup | {"method": method}, provenance, []))
            runs[method].rows.append(row)
        if options.json:
            results.save(options.json, results.merge([*earlier, *runs.values()]))
    print("```")
    for method, run in runs.items():
        print(f"\n{table.family_table(run.rows, f'Summary: {method}')}")
    return int(has_failed or any(row.is_wrong for run in runs.values() for row in run.rows))


if __name__ == "__main__":
    sys.exit(main())
