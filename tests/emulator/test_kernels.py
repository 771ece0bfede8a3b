"""Runs the ordinary op tests on the emulated CUDA kernels, under the sanitizers."""

import collections
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ORDERS = ["forward", "reverse"]
REGIMES = {
    "RowKernel": {"PartialWarpRows", "WarpRows", "BlockRows", "SplitRows"},
    "ColumnKernel": {"WholeSamples", "WholeColumns", "SplitColumns"},
}


def library(name):
    compiler = os.environ.get("CXX", "c++")
    return subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Both orders at once. For each: the exit status, the output and the record of launches."""
    directory = tmp_path_factory.mktemp("emulation")
    processes = {}
    for order in ORDERS:
        environment = {
            # Without libstdc++ beside it, AddressSanitizer cannot intercept a throw.
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=2",
            "OMP_NUM_THREADS": "1",
            "NORMOPS_EMULATOR_ORDER": order,
            "NORMOPS_EMULATOR_RECORD": str(directory / f"{order}.record"),
        }
        options = [
            "-m",
            "on_cpu and not large",
            "-o",
            "pythonpath=build/emulated tests",
            "-p",
            "no:cacheprovider",
        ]
        options.append("--ignore=tests/test_instruction_sets.py")
        with (directory / f"{order}.log").open("w") as log:
            processes[order] = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-q", "--capture=sys", "--tb=short", *options],
                env=os.environ | environment,
                cwd=ROOT,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
    return {
        order: (
            process.wait(),
            *((directory / f"{order}.{kind}").read_text() for kind in ("log", "record")),
        )
        for order, process in processes.items()
    }


@pytest.mark.parametrize("order", ORDERS)
def test_op_tests_pass(order, runs):
    status, output, _ = runs[order]
    assert status == 0, output[-8000:]


@pytest.mark.parametrize("order", ORDERS)
def test_every_kernel_is_reached_and_every_pass_in_every_regime(order, runs):
    events = [line.split("\t") for line in runs[order][2].splitlines()]
    existing = {kernel for event, kernel in events if event == "exists"}
    assert existing
    assert existing == {kernel for event, kernel in events if event != "exists"}

    assert "SplitMerge" in {event for event, _ in events}

    reached = collections.defaultdict(set)
    for event, kernel in events:
        walk = re.search(r"(RowKernel|ColumnKernel)<(?:.*?MapPass<)?[^<]*?(\w+)<", kernel)
        if walk and event != "exists":
            reached[walk.groups()].add(event)
    assert {walk for walk, _ in reached} == set(REGIMES)
    assert reached == {(walk, name): REGIMES[walk] for walk, name in reached}
