"""CPUs other than this one: x86-64 without AVX is emulated, and aarch64 is compiled for."""

import platform
import re

import pytest
from processes import ROOT, pytest_command, run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="starts from x86-64")
KERNELS = sorted(ROOT.glob("csrc/cpu/kernels/*.cpp"))


def test_every_op_runs_without_avx():
    """One AVX instruction in shared code, or a wrong choice of kernels, would be fatal here."""
    tests = pytest_command("tests/test_properties.py", instruction_set="baseline")
    # Left to guess, NumPy's BLAS picks instructions that the emulated CPU lacks.
    variables = {"OPENBLAS_CORETYPE": "Nehalem", "OMP_NUM_THREADS": 2, "NORMOPS_TEST_CASES": 150}
    run("qemu-x86_64", "-cpu", "Nehalem", *tests, "-k", "not same_bits", **variables)


@pytest.mark.parametrize("source", KERNELS, ids=lambda path: path.name)
def test_kernels_compile_for_aarch64_with_neon(source):
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-math-errno", "-DNORMOPS_ISA=baseline"]
    flags += ["-Wall", "-Wextra", "-Werror", "-Icsrc", "-DNORMOPS_BODY="]
    assembly = run("aarch64-linux-gnu-g++", *flags, "-S", "-o", "-", source)
    # Top-k compares the elements' bits.
    operations = "cmgt|cmge" if source.stem == "topk" else "fadd|fmul|fmla|fcmgt|fcmge"
    if "dtype" in source.read_text() and source.stem != "transpose":  # no arithmetic otherwise
        for lanes in ["4s"] if source.stem == "accumulate" else ["4s", "2d"]:  # it has no float64
            assert re.search(rf"\b({operations})\tv\d+\.{lanes}", assembly)
