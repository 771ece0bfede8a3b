"""The whole process under QEMU, as an x86-64 CPU without AVX."""

import platform

import pytest
from processes import pytest_command, run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="starts from x86-64")


def test_every_op_runs_without_avx():
    """One AVX instruction in shared code, or a wrong choice of kernels, would be fatal here."""
    tests = pytest_command("tests/test_properties.py", instruction_set="baseline")
    # Left to guess, NumPy's BLAS picks instructions that the emulated CPU lacks.
    variables = {"OPENBLAS_CORETYPE": "Nehalem", "OMP_NUM_THREADS": 2, "NORMOPS_TEST_CASES": 150}
    run("qemu-x86_64", "-cpu", "Nehalem", *tests, "-k", "not same_bits", **variables)
