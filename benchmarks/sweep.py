"""The sweep mode: walks one size at a time through its range, to find cliffs."""

import itertools
import math
from collections.abc import Iterator, Sequence

from benchmarks import markdown
from benchmarks.errors import InputError
from benchmarks.results import FLOOR, OURS, Case, Row, Step
from benchmarks.workloads import check_names
from torch_normops._check.workloads import Workload

CLIFF = 1.5  # times the cost of a neighbouring size
SLOWER = 0.95  # a speedup below this is not noise

_ELEMENTS = 2**21  # in each input, unless the swept size alone needs more
_REDUCTIONS = ("softmax", "log_softmax", "l2_normalize", "max", "minmax")
_REDUCED_LENGTH = 64  # while the inner size is swept
_GROUPS, _IMAGE = 32, (32, 32)
_LEGEND = (
    "Times are in ns per element. Under a peer's name is its time over ours. A cliff costs "
    f"{CLIFF} times as much as the size before or after it, per element and over the floor."
)


def chosen(names: set[str], quick: bool) -> list[Workload]:
    """Of the ops and axes that are named. Naming no op, or no axis, means all of them."""
    swept = list(workloads(quick))
    ops, axes = {w.op for w in swept}, {_axis(w) for w in swept}
    check_names(names, ops | axes)
    ops, axes = ops & names or ops, axes & names or axes
    if found := [w for w in swept if w.op in ops and _axis(w) in axes]:
        return found
    raise InputError(f"there is no sweep of {' '.join(sorted(names))}")


def workloads(quick: bool) -> Iterator[Workload]:
    """Each is named AXIS=SIZE."""
    for op in (*_REDUCTIONS, "group_norm"):
        for length in sizes(2**24, quick):
            name, rows = f"length={length}", _batch(length)
            if op == "group_norm":
                groups = min(rows, _GROUPS)
                yield Workload(name, op, (rows // groups, groups, length), (groups,))
            else:
                yield Workload(name, op, (rows, length), (1,))
    for op in _REDUCTIONS:
        for inner in sizes(4096, quick):
            shape = (_batch(_REDUCED_LENGTH * inner), _REDUCED_LENGTH, inner)
            yield Workload(f"inner={inner}", op, shape, (1,))
    for op, channels_last in itertools.product(("group_norm", "group_norm_silu"), (False, True)):
        for channels in sizes(128, quick):
            sample = (_GROUPS * channels, *_IMAGE)
            batch = _batch(math.prod(sample))
            yield Workload(f"channels={channels}", op, (batch, *sample), (_GROUPS,), channels_last)


def sizes(most: int, quick: bool) -> list[int]:
    """The powers of two, one past each, and while vector tails matter, one short and halfway."""
    powers = [2**exponent for exponent in range(0, most.bit_length(), 2 if quick else 1)]
    chosen = {most, *powers, *(power + 1 for power in powers)}
    if not quick:
        chosen.update(n for power in powers if power <= 256 for n in (power - 1, power * 3 // 2))
    return sorted(size for size in chosen if 1 <= size <= most)


def flags(series: Sequence[Row]) -> list[str]:
    """What is amiss with each row of a series of ascending sizes, if anything."""
    # Both measures must rise: the first also does past the cache, the second if the floor dips.
    steps = list(itertools.starmap(_step, itertools.pairwise(series)))
    over_before = [1, *(min(s.per_element, s.over_floor) for s in steps)]
    over_after = [*(1 / max(s.per_element, s.over_floor) for s in steps), 1]
    found = []
    for row, step in zip(series, map(max, over_before, over_after), strict=True):
        notes = [f"cliff {step:.1f}x"] if step >= CLIFF else []
        notes += [f"slower than {peer}" for peer, ratio in row.speedups.items() if ratio < SLOWER]
        found.append(", ".join(notes))
    return found


def render(rows: Sequence[Row]) -> Iterator[str]:
    yield _LEGEND
    flagged = []
    for title, series in markdown.grouped(rows, _series_title).items():
        series.sort(key=_size)
        records = list(map(_record, series, flags(series)))
        flagged += [{"series": title} | record for record in records if record["flag"]]
        yield f"### {title}"
        yield markdown.table(records, text_columns=2)
    yield f"### Flagged: {len(flagged)} of {len(rows)}"
    if flagged:
        yield markdown.table(flagged, text_columns=3)


def _step(before: Row, row: Row) -> Step:
    """From the two rows' times, unless the report holds a step that was timed side by side."""
    name = before.case.workload.name
    if row.step and row.step.before == name:
        return row.step
    per_element = row.seconds_per_element() / before.seconds_per_element()
    return Step(name, per_element, row.over_floor() / before.over_floor())


def _batch(elements_each: int) -> int:
    return max(1, round(_ELEMENTS / elements_each))


def _axis(workload: Workload) -> str:
    return workload.name.partition("=")[0]


def _size(row: Row) -> int:
    return int(row.case.workload.name.partition("=")[2])


def _series_title(case: Case) -> str:
    layout = ", channels last" if case.workload.channels_last else ""
    return f"{case.workload.op} by {_axis(case.workload)}{layout}, {markdown.dtype_and_pass(case)}"


def _record(row: Row, flag: str) -> dict[str, str]:
    timed = [name for name in (OURS, "eager", FLOOR) if name in row.timings]
    return {
        "size": str(_size(row)),
        "shape": markdown.shape(row.case.workload),
        **{f"{name}, ns": f"{row.seconds_per_element(name) * 1e9:.3f}" for name in timed},
        "ours / floor": markdown.ratio(row.over_floor()),
        **markdown.speedup_cells(row),
        "result": markdown.verdict(row),
        "flag": flag,
    }
