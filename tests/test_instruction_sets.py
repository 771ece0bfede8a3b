"""Runs the kernel tests again on each instruction set that the CPU has."""

import math

import pytest
from processes import CAPABILITIES, instruction_sets, pytest_command, run
from random_cases import CASES


def run_on(name, *arguments, **variables):
    command = pytest_command(*arguments, instruction_set=name)
    run(*command, ATEN_CPU_CAPABILITY=CAPABILITIES[name], **variables)


@pytest.mark.started_first
@pytest.mark.parametrize("name", instruction_sets()[:-1])  # this process tests the last
def test_kernels_pass_on(name):
    run_on(name, "-m", "kernel and not large and not slow")


@pytest.mark.long
@pytest.mark.parametrize("name", instruction_sets())
def test_a_share_of_the_random_cases_passes_on(name):
    share = math.ceil(CASES / len(instruction_sets()))
    run_on(name, "tests/test_properties.py", NORMOPS_TEST_CASES=share)
