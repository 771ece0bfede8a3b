"""Runs the ordinary op tests on the emulated CUDA kernels, under the sanitizers."""

import collections
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import attempt, pytest_command, sanitizer_variables

ORDERS = {"forward": "H100", "reverse": "small"}  # and the card that each is planned for
REGIMES = {
    "RowKernel": {"PartialWarpRows", "WarpRows", "BlockRows", "SplitRows"},
    "ColumnKernel": {"WholeSamples", "WholeColumns", "SplitColumns"},
    "WholeGroupKernel": {"BlockRows"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Both orders at once. For each: the finished process and the record of launches."""
    directory = tmp_path_factory.mktemp("emulation")
    command = pytest_command(
        "-m",
        "on_cpu and not large and not slow",
        package="build/emulated",
        instruction_set="emulated-cuda",
    )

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


@pytest.mark.parametrize("order", ORDERS)
def test_every_kernel_is_reached_and_every_pass_in_every_regime(order, runs):
    events = [line.split("\t") for line in runs[order][1].read_text().splitlines()]
    existing = {kernel for event, kernel in events if event == "exists"}
    assert existing
    assert existing == {kernel for event, kernel in events if event != "exists"}

    assert "SplitMerge" in {event for event, _ in events}

    reached = collections.defaultdict(set)
    for event, kernel in events:
        walk = re.search(rf"({'|'.join(REGIMES)})<(?:(?:.*?MapPass<)?[^<]*?(\w+)<)?", kernel)
        if walk and event != "exists":
            reached[walk.groups()].add(event)
    assert {walk for walk, _ in reached} == set(REGIMES)
    assert reached == {(walk, name): REGIMES[walk] for walk, name in reached}
