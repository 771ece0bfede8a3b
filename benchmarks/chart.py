"""The chart of a run: our speed over eager's, by family."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import table
from benchmarks.errors import InputError
from benchmarks.results import FORMAT, PASSES, Run

COLORS = {"forward": "#1f5fa8", "training": "#8fbce6"}
_BAR = 0.38  # of the distance between families
# Text stays text, which keeps the file small, and its ids repeat, which keeps diffs small.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": FORMAT, "font.size": 10}


def check_target(path: Path) -> None:
    """Raises if the chart could not be saved there, so that no run is wasted."""
    if not importlib.util.find_spec("matplotlib"):
        raise InputError("--chart needs matplotlib: see requirements-bench.txt")
    if path.suffix != ".svg" or not path.parent.is_dir():
        raise InputError(f"--chart needs an .svg file in a folder that exists, but got {path}")
    if path.exists() and not _is_chart(path):
        raise InputError(f"{path} is not a benchmark chart, so it will not be overwritten")


def save(path: Path, runs: Sequence[Run]) -> None:
    import matplotlib

    check_target(path)
    if [run.mode for run in runs] != ["table"]:
        found = ", ".join(f"{run.mode} ({run.setup['method']})" for run in runs) or "none"
        raise InputError(f"a chart needs the main table of one setup and method, but got: {found}")
    try:
        with matplotlib.rc_context(STYLE):
            _draw(runs[0]).savefig(path, metadata={"Creator": FORMAT, "Date": None})
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _draw(run: Run) -> Any:
    from matplotlib.figure import Figure

    rows = [row for row in run.rows if "eager" in row.speedups]
    if not rows or any(row.is_wrong for row in rows):
        raise InputError("a chart needs eager's times, and no wrong result")
    families, dtypes = table.by_family(rows), table.headline_dtypes(rows)
    size = (7.5, 1.65 + 0.45 * len(families))
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()

    for offset, name in zip((-_BAR / 2, _BAR / 2), PASSES, strict=True):
        means = {
            position + offset: mean
            for position, members in enumerate(families.values())
            if (mean := table.mean_speedup(table.select(members, dtypes, name == "training")))
        }
        if means:
            # Bars start from eager's speed, so that a loss points the other way.
            widths = [mean - 1 for mean in means.values()]
            bars = axes.barh(
                list(means), widths, _BAR, left=1, color=COLORS[name], label=PASSES[name]
            )
            labels = [f"{mean:.1f}\N{MULTIPLICATION SIGN}" for mean in means.values()]
            axes.bar_label(bars, labels, padding=3)

    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.margins(x=0.12)
    axes.set_yticks(range(len(families)), families)
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(_caption(run, dtypes), color="#555555", fontsize=9)
    figure.suptitle("Speed over eager PyTorch", fontweight="bold")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _is_chart(path: Path) -> bool:
    return path.is_file() and f"<dc:title>{FORMAT}</dc:title>".encode() in path.read_bytes()


def _caption(run: Run, dtypes: Sequence[str]) -> str:
    setup = run.setup
    where = setup["device"]
    if where == "cpu":
        cpu = setup["cpu"].partition(" (family")[0]
        where = f"{cpu}, {setup['instruction_set']}, {setup['threads']} threads"
    return (
        f"Geometric mean over the workloads in {' and '.join(dtypes)}, on a log scale\n"
        f"Method: {setup['method']}\n"
        f"{where}, {setup['allocator']} allocator, torch {run.provenance['torch']}"
    )
