"""Measures the manual's figures again, and rewrites its tables and its chart."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import backend, environment, linear, overhead, results, run, table

ROOT = Path(__file__).parents[1]
_JOB_ROUNDS = 7  # a single round is often 10% off


def _machine() -> str:
    setup, versions = environment.describe_setup("cpu"), environment.describe_provenance()
    return (
        f"{setup['cpu']}, {setup['instruction_set']}, {setup['threads']} threads, "
        f"torch {versions['torch']}"
    )


def _with_machine(text: str) -> str:
    facts = environment.describe_setup("cpu") | environment.describe_provenance()
    return f"{text}\n\nMeasured on {facts['date']}: {_machine()}, {facts['allocator']} allocator."


def _kernels() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        arguments = ["--without=tensorflow", "--dtype=float32,bfloat16", f"--json={report}"]
        if status := run.main(arguments):
            sys.exit(status)
        rows = results.load(report)[0].rows
    return {"kernels": _with_machine(table.summary(rows)), "families": table.headline(rows)}


def _jobs() -> dict[str, str]:
    from benchmarks import jobs_chart, models  # which import transformers and the others

    comparisons = list(models.compare_all(models.parse_arguments([f"--rounds={_JOB_ROUNDS}"])))
    jobs_chart.save(ROOT / "docs/jobs.svg", comparisons, _machine())
    return {"jobs": _with_machine(models.render(comparisons))}


# Each has its allocator, and gives the text of some of the manual's blocks.
BENCHMARKS: dict[str, tuple[str, Callable[[], dict[str, str]]]] = {
    "kernels": ("warm", _kernels),
    "jobs": ("default", _jobs),
    "linear": ("default", lambda: {"linear": _with_machine(linear.report([]))}),
    "backend": ("warm", lambda: {"backend": _with_machine(backend.report())}),
    "overhead": ("default", lambda: {"overhead": _with_machine(overhead.report())}),
}


def fill_block(name: str, text: str, root: Path = ROOT) -> None:
    """Replaces what lies between the two comments that mark the block, on whichever page."""
    start, end = f"<!-- make figures: {name} -->\n", "<!-- end of figures -->\n"
    block = re.compile(f"{start}.*?{end}", re.DOTALL)
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        if found := block.search(old := page.read_text(encoding="utf-8")):
            new = f"{old[: found.start()]}{start}\n{text}\n\n{end}{old[found.end() :]}"
            page.write_text(new, encoding="utf-8")
            return
    sys.exit(f"No page has the lines {start.strip()} and {end.strip()}, for:\n\n{text}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.figures", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    names = parser.parse_args(arguments).names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"unknown {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    command = ["-m", "benchmarks.figures"]
    if len(names) > 1:  # a process has one allocator
        statuses = [subprocess.call([sys.executable, *command, name]) for name in names]
        sys.exit(any(statuses))
    allocator, measure = BENCHMARKS[names[0]]
    environment.enter(allocator, None, [*command, *names])
    for name, text in measure().items():
        fill_block(name, text)


if __name__ == "__main__":
    main()
