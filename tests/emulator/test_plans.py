"""The CUDA launch plans, on both sides of each threshold in csrc/cuda/plan.h."""

import itertools
import os
import subprocess
from typing import NamedTuple

import pytest
from test_emulator import PROBE


class Case(NamedTuple):
    outer: int
    reduced: int
    inner: int = 1
    element_bytes: int = 4
    sources: int = 1
    skew: int = 0
    family_rows: int = 0  # asks for the plan that holds so many rows together


class Plan(NamedTuple):
    regime: str
    blocks: int
    threads: int
    shared_bytes: int
    team: int
    chunks: int


MANY = 99_999  # rows, which fill the card


def family(rows, reduced):
    """As GroupNorm's backward pass asks."""
    return Case(rows * 999, reduced, sources=2, family_rows=rows)


def ask(command, cases):
    return subprocess.check_output(
        [PROBE, command],
        input="\n".join(" ".join(map(str, case)) for case in cases),
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"},
        text=True,
    ).splitlines()


def plans(cases):
    lines = ask("plan", cases)
    return [Plan(regime, *map(int, rest)) for regime, *rest in map(str.split, lines)]


@pytest.mark.parametrize(
    ("before", "after", "field", "expected"),
    [
        (Case(MANY, 8), Case(MANY, 12), "team", (1, 2)),
        (Case(MANY, 256), Case(MANY, 260), "team", (8, 16)),
        (Case(MANY, 31), Case(MANY, 33), "regime", ("WholeSamples", "PartialWarpRows")),
        (Case(MANY, 512), Case(MANY, 516), "regime", ("PartialWarpRows", "WarpRows")),
        (Case(MANY, 1024), Case(MANY, 1028), "regime", ("WarpRows", "BlockRows")),
        (Case(MANY, 1024), Case(MANY, 1024, skew=1), "regime", ("WarpRows", "BlockRows")),
        (Case(MANY, 1021), Case(MANY, 1022), "regime", ("WarpRows", "BlockRows")),
        (Case(MANY, 2048), Case(MANY, 2052), "team", (64, 96)),
        (Case(264, 2048), Case(265, 2048), "team", (256, 192)),
        (Case(999, 32768), Case(999, 32772), "regime", ("BlockRows", "SplitRows")),
        (Case(999, 65536, 1, 2), Case(999, 65544, 1, 2), "regime", ("BlockRows", "SplitRows")),
        (Case(999, 16384, 1, 8), Case(999, 16386, 1, 8), "regime", ("BlockRows", "SplitRows")),
        (
            Case(999, 16384, sources=2),
            Case(999, 16388, sources=2),
            "regime",
            ("BlockRows", "SplitRows"),
        ),
        (Case(128, 16384), Case(127, 16384), "regime", ("BlockRows", "SplitRows")),
        (Case(1, 16380), Case(1, 16384), "regime", ("BlockRows", "SplitRows")),
        (family(16, 1024), family(17, 1024), "regime", ("BlockRows", "Other")),
        (family(16, 1), family(15, 1), "regime", ("BlockRows", "Other")),
        (Case(1, 16, 128), Case(1, 16, 132), "regime", ("WholeSamples", "WholeColumns")),
        (Case(9999, 64, 144), Case(9999, 64, 148), "regime", ("WholeSamples", "WholeColumns")),
        (Case(1, 3072, 3), Case(1, 3073, 3), "regime", ("WholeSamples", "SplitColumns")),
        (Case(1, 576, 4096), Case(1, 577, 4096), "regime", ("WholeColumns", "SplitColumns")),
        (Case(1, 1440, 124), Case(1, 1440, 128), "chunks", (20, 10)),
        (Case(2**16, 4, 4), Case(2**17, 4, 4), "blocks", (512, 512)),
        (Case(2**15, 4, 4), Case(2**20, 4, 4), "blocks", (256, 1821)),
    ],
)
def test_thresholds(before, after, field, expected):
    assert tuple(getattr(plan, field) for plan in plans([before, after])) == expected


def test_one_row_or_one_sample_fills_a_card():
    multiprocessors = 132
    cases = [Case(1, 10**7), Case(1, 64 * 128 * 128, 1, 2), Case(1, 4096, 512), Case(1, 10**6, 2)]
    assert all(plan.blocks >= 0.95 * multiprocessors for plan in plans(cases))


def test_every_plan_can_be_launched_also_past_32_bits():
    sizes = [1, 2, 3, 31, 64, 127, 513, 2049, 9217, 10**6 + 1, 2**31 - 1, 2**31, 2**33 + 1]
    cases = [
        Case(*extents, element_bytes, sources, skew)
        for extents in itertools.product(sizes, repeat=3)
        for element_bytes, sources, skew in itertools.product([2, 4, 8], [1, 2], [0, 1])
        if extents[0] * extents[1] * extents[2] * element_bytes <= 2**37
    ]
    for case, plan in zip(cases, plans(cases), strict=True):
        assert 0 < plan.blocks < 2**31, case
        assert plan.threads in range(32, 1025, 32), case
        assert plan.shared_bytes <= 48 * 1024, case
        assert 0 < plan.team <= plan.threads, case
        # No block holds more than 64K elements, so fewer blocks could not cover the tensor.
        assert plan.blocks * 2**16 >= case.outer * case.reduced * case.inner, case


def test_merge_thresholds():
    counts = [1, 7, 8, 4096, 4097, 2**32]
    expected = ["1 1", "1 1", "2 1", "256 1", "256 2", f"256 {2**20}"]
    assert ask("merge", [[count] for count in counts]) == expected
