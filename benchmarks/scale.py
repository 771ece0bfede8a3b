"""The scale mode: how time and memory grow when a workload is ten times the size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from benchmarks import markdown
from benchmarks.results import FLOOR, OURS, Row
from benchmarks.workloads import enlarged
from torch_normops._check.workloads import Workload

FACTOR = 10

_LEGEND = (
    f"Growth is the time per element at {FACTOR} times the size, over that at the listed size. "
    "The other columns are for the larger size. Extra memory is the peak beyond the results, "
    "as a share of the input."
)


def workloads(listed: Iterable[Workload]) -> Iterator[Workload]:
    for workload in listed:
        yield workload
        yield enlarged(workload, FACTOR)


def render(rows: Sequence[Row]) -> Iterator[str]:
    yield _LEGEND
    by_case = {row.case: row for row in rows}
    for title, members in markdown.grouped(rows, markdown.dtype_and_pass).items():
        larger = [replace(r.case, workload=enlarged(r.case.workload, FACTOR)) for r in members]
        records = [
            _record(small, by_case[case])
            for small, case in zip(members, larger, strict=True)
            if case in by_case
        ]
        yield f"### {title}"
        yield markdown.table(records, text_columns=2)


def _record(small: Row, large: Row) -> dict[str, str]:
    def growth(name: str) -> str:
        return markdown.ratio(large.seconds_per_element(name) / small.seconds_per_element(name))

    return {
        "workload": large.case.workload.name,
        "shape": markdown.shape(large.case.workload),
        "ns per element": f"{large.seconds_per_element() * 1e9:.3f}",
        "our growth": growth(OURS),
        "floor's growth": growth(FLOOR),
        "ours / floor": markdown.ratio(large.over_floor()),
        **markdown.speedup_cells(large),
        **{
            f"extra memory, {name}": f"{(memory.peak - memory.results) / large.input_bytes:.1%}"
            for name, memory in large.memory.items()
        },
        "result": markdown.verdict(small, large),
    }
