"""Reads workloads from a CSV file or the command line, and refuses those that cannot run."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.errors import InputError
from torch_normops._check.workloads import CONTESTS, Workload

STANDARD = Path(__file__).with_name("workloads.csv")
GROUP_NORMS = ("group_norm", "group_norm_silu", "group_norm_gelu")
SOFTMAXES = ("softmax", "log_softmax")
EXTREMA = ("max", "min", "minmax")

_COLUMNS = ("name", "op", "shape", "arg", "layout")
_REQUIRED_COLUMNS = _COLUMNS[:-1]


def read_workloads(path: Path = STANDARD) -> list[Workload]:
    """Takes a table as spreadsheets save it: any usual encoding, delimiter and column order."""
    workloads: dict[str, Workload] = {}
    for line, fields in _records(path):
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


def enlarged(workload: Workload, factor: int) -> Workload:
    """A larger batch, except that a single vector or a single image itself grows."""
    shape, arg = workload.shape, workload.arg
    if len(shape) > 1 and arg[:1] == (0,):
        shape, arg = (1, *shape), tuple(dim + 1 for dim in arg)
    sizes = list(shape)
    is_one_image = workload.op in GROUP_NORMS and shape[0] == 1 and len(shape) > 2
    sizes[2 if is_one_image else 0] *= factor
    # A new batch dim would move the channels.
    channels_last = workload.channels_last and len(shape) == len(workload.shape)
    return replace(workload, shape=tuple(sizes), arg=arg, channels_last=channels_last)


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the known fields of each row below the header."""
    text = _read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file: {error}") from None
        for position, (_, cells) in enumerate(rows):
            header = [cell.lower() for cell in cells]
            if set(_REQUIRED_COLUMNS) <= set(header):
                return _below_header(path, header, rows[position + 1 :])
    raise InputError(f"{path} has no header line with the columns {','.join(_COLUMNS)}")


def _below_header(
    path: Path, header: list[str], rows: list[tuple[int, list[str]]]
) -> Iterator[tuple[int, dict[str, str]]]:
    if repeated := [column for column in _COLUMNS if header.count(column) > 1]:
        raise InputError(f"{path} has the column {repeated[0]!r} more than once")
    for line, cells in rows:
        if not any(cells) or cells[0].startswith("#"):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: there are {len(cells)} cells for {len(header)} columns. "
                "Write a shape as 32x1000, and several dims as 2 3"
            )
        fields = dict(zip(header, cells, strict=False))
        yield line, {column: fields.get(column, "") for column in _COLUMNS}


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return "\n".join(text.splitlines())


def _workload(name: str, op: str, shape: str, arg: str = "", layout: str = "") -> Workload:
    op, layout = op.lower(), layout.lower()
    if not name:
        raise InputError("the name is empty")
    if op not in CONTESTS:
        raise InputError(f"op must be one of {', '.join(CONTESTS)}, but got {op!r}")
    sizes = _integers(re.split(r"[xX*\N{MULTIPLICATION SIGN}]", shape))
    if not sizes or min(sizes) < 1:
        raise InputError(f"shape must be positive integers joined by x, but got {shape!r}")
    numbers = _integers(arg.split())
    if numbers is None:
        raise InputError(f"arg must be integers with spaces between, but got {arg!r}")
    if layout not in ("", "contiguous", "channels_last"):
        raise InputError(f"layout must be contiguous or channels_last, but got {layout!r}")
    if layout == "channels_last" and len(sizes) < 3:
        raise InputError(f"channels_last needs at least 3 dims, but the shape is {shape}")

    if op in GROUP_NORMS:
        _check_groups(numbers, sizes)
    elif op != "truncated_normal":
        numbers = _reduced_dims(op, numbers, len(sizes))
    elif numbers:
        raise InputError(f"truncated_normal takes no arg, but got {arg!r}")
    return Workload(name, op, sizes, numbers, layout == "channels_last")


def _integers(words: list[str]) -> tuple[int, ...] | None:
    """A column with an empty cell may have been saved as floats, so 32.0 is taken too."""
    matches = [re.fullmatch(r"\s*([+-]?\d+)(\.0)?\s*", word) for word in words]
    return tuple(int(match[1]) for match in matches if match) if all(matches) else None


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
    if op != "l2_normalize" and dims[-1] - dims[0] >= len(dims):
        raise InputError(f"PyTorch's {op} can be timed on adjacent dims only, but got {list(arg)}")
    return tuple(dims)
