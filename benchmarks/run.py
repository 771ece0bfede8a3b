"""``python -m benchmarks.run``: see docs/benchmark.md."""

import argparse
import importlib
import io
import sys
from collections.abc import Iterator, Sequence

import torch

from benchmarks import chart, environment, report, results, scale, sweep
from benchmarks.errors import InputError
from benchmarks.measure import Settings, Trial, check_memory, measure
from benchmarks.options import parse
from benchmarks.results import BETWEEN_NEIGHBOURS, Case, Row, Run
from benchmarks.workloads import cases_of, named, parse_workload, read_workloads
from torch_normops._check.measure import devices
from torch_normops._check.workloads import Workload


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status: 1 if any result is wrong, and 2 for bad input."""
    options = parse(arguments)
    try:
        if options.chart:
            chart.check_target(options.chart)
        if options.show:
            runs = results.merge(run for path in options.show for run in results.load(path))
        else:
            cases = choose_cases(options)
            if options.device == "cpu":
                check_memory(cases)
            _set_up(options, arguments)
            runs = _compile(cases, options.device) if options.compile_only else _run(cases, options)
        report.show(runs)
        if options.chart:
            chart.save(options.chart, runs)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 1 if any(row.is_wrong for run in runs for row in run.rows) else 0


def choose_cases(options: argparse.Namespace) -> list[Case]:
    if cases := cases_of(_choose_workloads(options), options.dtypes, options.passes):
        return cases
    raise InputError("nothing to run: none of these workloads has a backward pass")


def _choose_workloads(options: argparse.Namespace) -> list[Workload]:
    if options.mode == "sweep":
        return sweep.chosen(set(options.names), options.quick)
    listed = [parse_workload(text) for text in options.shapes]
    if options.workloads:
        listed += read_workloads(options.workloads)
    chosen = named(listed or read_workloads(), options.names)
    return list(scale.workloads(chosen)) if options.mode == "scale" else chosen


def _set_up(options: argparse.Namespace, arguments: Sequence[str]) -> None:
    if options.device not in devices():
        raise InputError("--device cuda needs a GPU, and a build with CUDA")
    command = ["-m", "benchmarks.run", *arguments]
    environment.enter(options.allocator, options.instruction_set, command)
    if options.threads:
        torch.set_num_threads(options.threads)


def _compile(cases: Sequence[Case], device: str) -> list[Run]:
    for case in _with_progress(cases):
        Trial(case, device).peers(["compile"])
    return []


def _run(cases: Sequence[Case], options: argparse.Namespace) -> list[Run]:
    settings = Settings(
        options.device, options.peers, options.seconds, options.rounds, options.check
    )
    setup = environment.describe_setup(options.device) | {"method": BETWEEN_NEIGHBOURS}
    earlier = results.open_for_adding(options.json) if options.json else []
    rows: list[Row] = []
    runs: list[Run] = []
    try:
        for case in _with_progress(cases):
            rows.append(measure(case, settings))
            runs = [Run(options.mode, setup, environment.describe_provenance(), rows)]
            if options.json:
                results.save(options.json, earlier + runs)
    except BaseException:
        report.show(runs)  # what was measured before an interruption is still worth seeing
        raise
    return runs


def _with_progress(cases: Sequence[Case]) -> Iterator[Case]:
    """Draws a bar on a terminal, if tqdm is installed."""
    try:
        tqdm = importlib.import_module("tqdm").tqdm
    except ImportError:
        yield from cases
        return
    with tqdm(cases, unit="row", leave=False, disable=None) as bar:
        for case in bar:
            bar.set_description(f"{case.workload.name}, {case.dtype}")
            yield case


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a workload's name may be in any script
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
