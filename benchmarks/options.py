"""The benchmark's command line."""

import argparse
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from benchmarks.environment import ALLOCATORS, INSTRUCTION_SETS
from benchmarks.peers import PEERS
from benchmarks.results import PASSES

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_SECONDS = {"table": 0.4, "scale": 0.4, "sweep": 0.05}  # for each row
_QUICK_SECONDS = {"table": 0.1, "scale": 0.1, "sweep": 0.02}
_ROUNDS, _FEW_ROUNDS = 11, 5
_SLOW_TO_START = ("compile", "tensorflow")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.mode == "sweep" and (options.shapes or options.workloads):
        parser.error("--sweep makes its own shapes, so it takes no --shape or --workloads")
    if options.chart and options.mode != "table":
        parser.error(f"there is no chart for --{options.mode}")
    if options.compile_only and (options.json or options.chart):
        parser.error("--compile-only measures nothing, so it takes no --json or --chart")
    if options.show:
        unset = vars(parser.parse_args([])) | {"show": options.show, "chart": options.chart}
        if vars(options) != unset:
            parser.error("--show takes no other option than --chart")

    is_table, quick = options.mode == "table", options.quick
    options.dtypes = options.dtypes or (_DTYPES[:3] if is_table and not quick else ["float32"])
    options.passes = options.passes or (list(PASSES) if is_table else ["forward"])
    usual_peers = [peer for peer in PEERS if not (quick and peer in _SLOW_TO_START)]
    peers = options.peers or (usual_peers if is_table else ["eager"])
    options.peers = [peer for peer in peers if peer not in options.without]
    if options.seconds is None:
        options.seconds = (_QUICK_SECONDS if quick else _SECONDS)[options.mode]
    options.rounds = _FEW_ROUNDS if quick or options.mode == "sweep" else _ROUNDS
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.run",
        description="Checks each workload against float64, then times it beside its peers and "
        "the memory floor. See docs/benchmark.md.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("what to run").add_argument
    add("names", nargs="*", metavar="NAME", help="workloads, ops or sweep axes (default: all)")
    add("--dtype", dest="dtypes", **_list_of(_DTYPES))
    add("--pass", dest="passes", **_list_of(PASSES, "; training is forward and backward"))
    add("--peers", **_list_of(PEERS))
    add("--without", default=[], **_list_of(PEERS, ": peers to leave out"))
    add(
        "--shape",
        dest="shapes",
        action="append",
        default=[],
        metavar="OP:SHAPE[:ARG[:LAYOUT]]",
        help="a workload of your own, such as softmax:32x1000:1; may be repeated",
    )
    add("--workloads", type=Path, metavar="CSV", help="a file like benchmarks/workloads.csv")

    add = parser.add_argument_group("how").add_argument
    add("--quick", action="store_true", help="float32, briefly, without compile and tensorflow")
    add("--seconds", type=_at_least(0, float), help="time spent timing each row")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--threads", type=_at_least(1, int), help="for every contestant (default: PyTorch's)")
    add("--allocator", choices=ALLOCATORS, help="`make bench` runs with the warm one")
    add("--instruction-set", choices=INSTRUCTION_SETS, help="for both our kernels and PyTorch's")
    add("--no-check", dest="check", action="store_false", help="skip the check against float64")
    add("--compile-only", action="store_true", help="fill torch.compile's cache, and time nothing")

    add = parser.add_argument_group("other modes").add_mutually_exclusive_group().add_argument
    add("--sweep", dest="mode", action="store_const", const="sweep", help="look for cliffs")
    add("--scale", dest="mode", action="store_const", const="scale", help="ten times the size")
    add("--show", nargs="+", type=Path, metavar="JSON", help="print saved reports, merged")
    parser.set_defaults(mode="table")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="add the run to this report, or start one")
    add("--chart", type=Path, metavar="SVG", help="draw the summary")
    return parser


def _list_of(choices: Collection[str], remark: str = "") -> dict[str, Any]:
    """The keywords of a flag that takes names with commas between, and may be repeated."""

    def convert(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(
                f"unknown {unknown[0]!r}; choose from {', '.join(choices)}"
            )
        return names

    usage = f"any of {','.join(choices)}{remark}"
    return {"type": convert, "action": "extend", "metavar": "LIST", "help": usage}


def _at_least(least: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, but got {text}")
        return kind(text)

    return number
