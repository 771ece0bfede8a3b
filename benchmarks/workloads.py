"""Reads workloads from a CSV file or the command line, and refuses those that cannot run."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import ops, spelling, spreadsheet
from benchmarks.errors import InputError
from benchmarks.results import Case
from torch_normops._check.workloads import CONTESTS, Workload

STANDARD = Path(__file__).with_name("workloads.csv")


def read_workloads(path: Path = STANDARD) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    for line, fields in spreadsheet.records(path):
        try:
            workload = _workload(**fields)
            if workload.name in workloads:
                raise InputError(f"the name {workload.name!r} is already taken")
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        workloads[workload.name] = workload
    if not workloads:
        raise InputError(f"{path} has a header, but no workloads")
    return list(workloads.values())


def parse_workload(text: str) -> Workload:
    """From OP:SHAPE[:ARG[:LAYOUT]], which is also its name."""
    fields = [field.strip() for field in text.split(":")]
    try:
        if not 2 <= len(fields) <= 4:
            raise InputError("expected OP:SHAPE[:ARG[:LAYOUT]], such as softmax:32x1000:1")
        # A comma saves quoting here. In a file it might be a decimal mark.
        return _workload(text, *fields[:2], *(field.replace(",", " ") for field in fields[2:]))
    except InputError as error:
        raise InputError(f"--shape {text}: {error}") from None


def named(workloads: Sequence[Workload], names: Collection[str]) -> list[Workload]:
    """Those whose name or op is given, or all of them if none is."""
    check_names(names, {name for w in workloads for name in (w.name, w.op)})
    return [w for w in workloads if not names or w.name in names or w.op in names]


def check_names(names: Iterable[str], known: set[str]) -> None:
    if unknown := sorted(set(names) - known):
        raise InputError(f"unknown {', '.join(unknown)}; choose from {', '.join(sorted(known))}")


def cases_of(
    workloads: Iterable[Workload], dtypes: Iterable[str], passes: Iterable[str]
) -> list[Case]:
    cases = (
        Case(workload, dtype, name == "training")
        for name, dtype, workload in itertools.product(passes, dtypes, workloads)
        if name == "forward" or ops.describe(workload.op).has_backward
    )
    return list(dict.fromkeys(cases))


def enlarged(workload: Workload, factor: int) -> Workload:
    """A larger batch, except that a single vector or a single image itself grows."""
    shape, arg = workload.shape, workload.arg
    if len(shape) > 1 and arg[:1] == (0,) and ops.describe(workload.op).arg != "filters":
        shape, arg = (1, *shape), tuple(dim + 1 for dim in arg)
    sizes = list(shape)
    has_channels = ops.describe(workload.op).arg in ("groups", "channels")
    is_one_image = has_channels and shape[0] == 1 and len(shape) > 2
    sizes[2 if is_one_image else 0] *= factor
    # A new batch dim would move the channels.
    channels_last = workload.channels_last and len(shape) == len(workload.shape)
    return replace(workload, shape=tuple(sizes), arg=arg, channels_last=channels_last)


def _workload(name: str, op: str, shape: str, arg: str = "", layout: str = "") -> Workload:
    if not name:
        raise InputError("the name is empty")
    if not (known := spelling.op(op)):
        raise InputError(f"op must be one of {', '.join(CONTESTS)}, but got {op!r}")
    sizes = spelling.shape(shape)
    if not sizes or min(sizes) < 1:
        raise InputError(f"shape must be positive integers in full, as 32x1000, but got {shape!r}")
    numbers = spelling.integers(arg)
    if numbers is None:
        raise InputError(f"arg must be integers with spaces between, but got {arg!r}")
    if not (spelling.is_blank(layout) or spelling.layout(layout)):
        raise InputError(f"layout must be contiguous or channels_last, but got {layout!r}")
    channels_last = spelling.layout(layout) == "channels_last"
    if channels_last and len(sizes) < 3:
        raise InputError(f"channels_last needs at least 3 dims, but the shape is {shape}")

    kind = ops.describe(known).arg
    if kind == "groups":
        _check_groups(numbers, sizes)
    elif kind == "k":
        if len(numbers) != 1 or not 1 <= numbers[0] <= sizes[-1]:
            raise InputError(f"arg must be one k from 1 to {sizes[-1]}, but got {list(numbers)}")
    elif kind == "filters":
        if len(numbers) != 2 or not (0 <= numbers[0] <= sizes[-1] and 1 <= numbers[1] <= 100):
            raise InputError(f"arg must be top_k and top_p in percent, as 50 90, but got {arg!r}")
    elif kind == "channels" and math.prod(sizes[2:]) == 1:
        raise InputError(f"{known} needs a shape of NxC and several pixels, but got {shape}")
    elif kind not in ("channels", "nothing"):
        numbers = _reduced_dims(known, numbers, len(sizes))
    elif numbers:
        raise InputError(f"{known} takes no arg, but got {arg!r}")
    return Workload(name, known, sizes, numbers, channels_last)


def _check_groups(arg: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise InputError(f"GroupNorm needs a shape of NxC or more dims, but got {shape[0]}")
    if len(arg) != 1 or arg[0] < 1 or shape[1] % arg[0]:
        raise InputError(
            f"arg must be one group count that divides the {shape[1]} channels, but got {list(arg)}"
        )


def _reduced_dims(op: str, arg: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Ascending, and none negative."""
    dims = sorted({dim % rank for dim in arg if -rank <= dim < rank})
    if not arg or len(dims) < len(arg):
        raise InputError(
            f"arg must be the reduced dims, distinct and from {-rank} to {rank - 1}, "
            f"but got {list(arg)}"
        )
    if ops.describe(op).arg == "dim" and len(dims) > 1:
        raise InputError(f"{op} takes one dim of classes, but got {list(arg)}")
    if ops.describe(op).arg == "adjacent dims" and dims[-1] - dims[0] >= len(dims):
        raise InputError(f"PyTorch's {op} can be timed on adjacent dims only, but got {list(arg)}")
    return tuple(dims)
