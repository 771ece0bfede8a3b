"""The README's chart: what whole jobs gain."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.chart import COLORS, STYLE
from benchmarks.models import Comparison

_PANELS = {
    "Inference or sampling": (("inference", "sampling"), COLORS["forward"]),
    "Training step": (("training", "LoRA step"), COLORS["training"]),
}
_TIMES = "\N{MULTIPLICATION SIGN}"


def save(path: Path, comparisons: Sequence[Comparison], caption: str) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure((7.5, 3.1), layout="constrained")
        panels = figure.subplots(ncols=len(_PANELS), sharex=True, sharey=True)
        for axes, (title, (works, color)) in zip(panels, _PANELS.items(), strict=True):
            speedups = {c.model: c.speedup_quartiles()[1] for c in comparisons if c.work in works}
            # Bars start from stock's speed, so that a loss points the other way.
            axes.barh(list(speedups), [s - 1 for s in speedups.values()], left=1, color=color)
            for model, speedup in speedups.items():
                axes.text(max(speedup, 1), model, f" {speedup:.2f}{_TIMES}", va="center")
            axes.axvline(1, color="black", linewidth=0.8)
            axes.set_title(title, fontweight="bold", loc="left", fontsize=10)
            axes.margins(x=0.2)
            axes.tick_params(left=False, bottom=False, labelbottom=False)
            axes.spines[:].set_visible(False)
        panels[0].invert_yaxis()
        figure.supxlabel(f"Speed as a multiple of stock's. {caption}", color="#555555", fontsize=8)
        figure.savefig(path, metadata={"Date": None})
