"""The main mode's tables: one for each dtype and pass, then by workload and by family."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from benchmarks import markdown, ops
from benchmarks.results import OURS, PASSES, Row

_HEADLINE_DTYPES = ("float32", "bfloat16")
_LEGEND = (
    "Under a peer's name is its time over ours, so higher is better. Spread is the widest "
    "interquartile range in the row. Memory is in input sizes, as ours / eager's."
)


def render(rows: Sequence[Row]) -> Iterator[str]:
    yield _LEGEND
    for title, members in markdown.grouped(rows, markdown.dtype_and_pass).items():
        yield f"### {title}"
        yield markdown.table([_record(row) for row in members], text_columns=2)
    yield _workload_table(rows)
    yield family_table(rows)


def by_family(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return markdown.grouped(rows, lambda case: ops.describe(case.workload.op).family)


def headline_dtypes(rows: Sequence[Row]) -> list[str]:
    """The dtypes that the means cover: float32 and bfloat16, unless neither was run."""
    present = dict.fromkeys(row.case.dtype for row in rows)
    return [dtype for dtype in _HEADLINE_DTYPES if dtype in present] or list(present)


def select(rows: Sequence[Row], dtypes: Sequence[str], training: bool) -> list[Row]:
    return [row for row in rows if row.case.dtype in dtypes and row.case.training == training]


def mean_speedup(rows: Sequence[Row]) -> float | None:
    return _mean(row.speedups["eager"] for row in rows if "eager" in row.speedups)


def family_table(rows: Sequence[Row], title: str = "By family") -> str:
    dtypes = headline_dtypes(rows)
    records = [_family(name, members, dtypes) for name, members in by_family(rows).items()]
    return (
        f"### {title}\n\nOur speed as a multiple of eager's: geometric means over "
        f"{' and '.join(dtypes)}. The least ratio is over every dtype, pass and peer.\n\n"
        + markdown.table(records)
    )


def summary(rows: Sequence[Row]) -> str:
    """One table for the manual: each family's means, and then its workloads."""
    dtypes, records = headline_dtypes(rows), []
    for name, members in by_family(rows).items():
        means = _family(name, members, dtypes)
        records.append(
            {"Workload": f"**{name}**", "Shape": ""}
            | {title: f"**{means[title]}**" for title in ("Forward", "Training")}
        )
        workloads = markdown.grouped(members, lambda case: case.workload).values()
        records += [_workload(workload, dtypes) for workload in workloads]
    titles = dict.fromkeys((title for record in records for title in record), "")
    return markdown.table([titles | record for record in records], text_columns=2)


def headline(rows: Sequence[Row]) -> str:
    dtypes, titles = headline_dtypes(rows), ("Family", "Forward", "Training")
    families = (_family(name, members, dtypes) for name, members in by_family(rows).items())
    return markdown.table([{title: family[title] for title in titles} for family in families])


def _workload_table(rows: Sequence[Row]) -> str:
    dtypes = list(dict.fromkeys(row.case.dtype for row in rows))
    workloads = markdown.grouped(rows, lambda case: case.workload).values()
    return (
        f"### By workload\n\nForward and training are over eager, in {' / '.join(dtypes)}. "
        "The other columns are for the forward pass in the first of these.\n\n"
        + markdown.table([_workload(members, dtypes) for members in workloads], text_columns=2)
    )


def _record(row: Row) -> dict[str, str]:
    seconds, memory = row.timings[OURS].seconds, row.memory.values()
    kept = " / ".join(f"{each.kept / row.input_bytes:.2f}" for each in memory)
    return {
        "workload": row.case.workload.name,
        "shape": markdown.shape(row.case.workload),
        "us": f"{seconds * 1e6:.1f}",
        "GB/s": f"{row.traffic_bytes / seconds / 1e9:.1f}",
        "ours / floor": markdown.ratio(row.over_floor()),
        **markdown.speedup_cells(row),
        "spread": f"{max(timing.spread for timing in row.timings.values()):.0%}",
        "peak memory": " / ".join(f"{each.peak / row.input_bytes:.2f}" for each in memory),
        "kept": kept if row.case.training else markdown.NOTHING,
        "result": markdown.verdict(row),
    }


def _family(name: str, rows: Sequence[Row], dtypes: Sequence[str]) -> dict[str, str]:
    forward, training = select(rows, dtypes, False), select(rows, dtypes, True)
    over_fastest = _mean(min(row.speedups.values()) for row in forward if row.speedups)
    return {
        "Family": name,
        "Forward": markdown.ratio(mean_speedup(forward)),
        "Training": markdown.ratio(mean_speedup(training)),
        "Forward, over the fastest peer": markdown.ratio(over_fastest),
        "Our forward time over the floor's": markdown.ratio(_mean_over_floor(forward, OURS)),
        "Eager's": markdown.ratio(_mean_over_floor(forward, "eager")),
        "Least ratio to any peer": _least(rows),
    }


def _workload(rows: Sequence[Row], dtypes: Sequence[str]) -> dict[str, str]:
    workload = rows[0].case.workload
    record = {"Workload": workload.name, "Shape": markdown.shape(workload)}
    others = []
    for row in select(rows, dtypes[:1], training=False):
        record[f"{dtypes[0]}, \N{MICRO SIGN}s"] = f"{row.timings[OURS].seconds * 1e6:.0f}"
        record["Over the floor"] = markdown.ratio(row.over_floor())
        others = [(ratio, peer) for peer, ratio in row.speedups.items() if peer != "eager"]
    for name in PASSES:
        speedups = [mean_speedup(select(rows, [dtype], name == "training")) for dtype in dtypes]
        record[name.title()] = " / ".join(map(markdown.ratio, speedups)) if any(speedups) else ""
    if others:
        ratio, peer = min(others)
        record["Closest other peer"] = f"{markdown.ratio(ratio)} ({peer})"
    return record


def _least(rows: Sequence[Row]) -> str:
    ratios = [(speedup, peer, row.case) for row in rows for peer, speedup in row.speedups.items()]
    if not ratios:
        return markdown.NOTHING
    speedup, peer, case = min(ratios, key=lambda entry: entry[0])
    where = f"{case.workload.name}, {markdown.dtype_and_pass(case)}"
    return f"{markdown.ratio(speedup)} ({peer}: {where})"


def _mean_over_floor(rows: Sequence[Row], name: str) -> float | None:
    return _mean(row.over_floor(name) for row in rows if name in row.timings)


def _mean(ratios: Iterable[float]) -> float | None:
    values = list(ratios)
    return statistics.geometric_mean(values) if values else None
