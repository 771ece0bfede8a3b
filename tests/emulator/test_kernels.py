"""Runs the ordinary op tests on the emulated CUDA kernels, under the sanitizers."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import attempt, pytest_command, run, sanitizer_variables

EMULATED = {"package": "build/emulated", "instruction_set": "emulated-cuda"}
ORDERS = {"forward": "H100", "reverse": "small"}  # and the card that each is planned for
ROWS = {"PartialWarpRows", "WarpRows", "BlockRows", "SplitRows"}
REGIMES = {
    "RowKernel": ROWS,
    "ColumnKernel": {"WholeSamples", "WholeColumns", "SplitColumns"},
    "WholeGroupKernel": {"BlockRows"},
    "StrandMomentsKernel": {"Strands"},
    "StrandSumsKernel": {"Strands"},
    "StrandWriteKernel": {"Strands"},
    "SumDownRowsKernel": {"Strands"},
    "SumAcrossColumnsKernel": {"Other"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Both orders at once. For each: the finished process and the record of launches."""
    directory = tmp_path_factory.mktemp("emulation")
    command = pytest_command("-m", "on_cpu and not large and not slow", **EMULATED)

    def run_in(order):
        result = attempt(
            *command,
            **sanitizer_variables(),
            OMP_NUM_THREADS=1,
            NORMOPS_EMULATOR_ORDER=order,
            NORMOPS_EMULATOR_CARD=ORDERS[order],
            NORMOPS_EMULATOR_RECORD=directory / order,
            NORMOPS_TEST_CASES=os.environ.get("NORMOPS_TEST_CASES", 750),
            NORMOPS_TEST_SEED=f"{os.environ.get('NORMOPS_TEST_SEED', 0)} {order}",
        )
        return result, directory / order

    with ThreadPoolExecutor() as pool:
        return dict(zip(ORDERS, pool.map(run_in, ORDERS), strict=True))


@pytest.mark.parametrize("order", ORDERS)
def test_op_tests_pass(order, runs):
    result, _ = runs[order]
    assert result.returncode == 0, result.stdout[-8000:]


def test_launches_and_bytes():
    command = pytest_command("tests/emulator/traffic.py", **EMULATED)
    run(*command, **sanitizer_variables(), OMP_NUM_THREADS=1)


def events_of(finished):
    """The regime or "exists", the kernel, and the file of the test that launched it."""
    return [line.split("\t") for line in finished[1].read_text().splitlines()]


@pytest.mark.parametrize("order", ORDERS)
def test_every_kernel_is_reached(order, runs):
    events = events_of(runs[order])
    existing = {kernel for event, kernel, _ in events if event == "exists"}
    assert existing
    assert existing == {kernel for event, kernel, _ in events if event != "exists"}
    assert "SplitMerge" in {event for event, _, _ in events}


@pytest.mark.parametrize("order", ORDERS)
def test_the_smoke_test_alone_reaches_every_pass_in_every_regime(order, runs):
    reached = {}
    for event, kernel, test_file in events_of(runs[order]):
        if walk := re.search(
            rf"({'|'.join(REGIMES)})<(?:(?:.*?SharedPass<)?[^<,]*?(\w+)<)?", kernel
        ):
            regimes = reached.setdefault(walk.groups(), set())
            regimes.update([event] if test_file == "tests/test_regimes.py" else [])
    assert {walk for walk, _ in reached} == set(REGIMES)
    assert reached == {(walk, name): REGIMES[walk] for walk, name in reached}


def test_clusters_are_launched_only_where_they_are_asked_for_and_exist(runs):
    def clustered(order):
        return [(k, file) for event, k, file in events_of(runs[order]) if event == "ClusterRows"]

    kernels, files = zip(*clustered("forward"), strict=True)
    assert set(files) == {"tests/test_thresholds.py"}
    for name in ["::Softmax<", "Backward<", "L2Normalize<", "Extrema<", "Planar", "WholeGroup"]:
        assert any(name in kernel for kernel in kernels), name
    assert clustered("reverse") == []
