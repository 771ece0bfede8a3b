"""The emulation catches the faults that it is there to catch."""

import os
import subprocess
from pathlib import Path

import pytest

PROBE = Path(__file__).parents[2] / "build/emulated/probe"


def probe(fault, order):
    environment = {**os.environ, "NORMOPS_EMULATOR_ORDER": order, "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run([PROBE, fault], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize("kernel", ["none", "copy", "cluster", "defined"])
def test_a_correct_kernel_passes(kernel, order):
    result = probe(kernel, order)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("missing_barrier", "wrong result"),
        ("unwritten_shared", "wrong result"),
        ("divergent_barrier", "a barrier is not reached by every thread"),
        ("misaligned_load", "misaligned address"),
        ("undefined_alignment", "misaligned address"),
        ("undefined_after_scope", "stack-use-after-scope"),
        ("undefined_index", "out of bounds"),
        ("undefined_overflow", "signed integer overflow"),
        ("overrun", "heap-buffer-overflow"),
        ("shared_overrun", "heap-buffer-overflow"),
        ("short_mask", "mask leaves out the lane"),
        ("exited_lane", "mask names a lane that does not take part"),
        ("unequal_shuffles", "values of different sizes"),
        ("launch_bounds", "exceeds the kernel's launch bounds"),
        ("too_much_shared", "more than 48 KB"),
        ("huge_grid", "grid is empty or too large"),
        ("copy_read_early", "wrong result"),
        ("copy_never_finished", "never waited for"),
        ("cluster_not_yet_running", "a block that may not be running"),
        ("cluster_barrier_missing", "wrong result"),
        ("cluster_block_leaves", "not reached by every block"),
        ("cluster_writes_too_early", "does not wait for it"),
    ],
)
def test_catches(fault, report, order):
    result = probe(fault, order)
    assert result.returncode != 0
    assert report in result.stderr


def test_some_races_show_in_one_order_only():
    assert probe("barrier_missing_in_one_order", "forward").returncode == 0
    assert "wrong result" in probe("barrier_missing_in_one_order", "reverse").stderr
