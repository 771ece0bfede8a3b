"""The AVX-512 kernels on a CPU that need not have it, under the sanitizers.

They take other paths than AVX2's: twice the lanes, other limits, and another exponential.
"""

import re

from processes import ROOT, pytest_command, run, sanitizer_variables

PACKAGE = "build/avx512"


def test_the_kernels_in_avx2s_place_have_sixteen_lanes():
    symbols = run("nm", "--demangle", ROOT / PACKAGE / "library.so")
    assert re.search(r"normops::cpu::avx2::.*float __vector\(16\)", symbols)


def test_kernels_pass():
    options = ["-m", "kernel and not large and not slow", "-n", "auto", "--maxprocesses", "4"]
    command = pytest_command(*options, package=PACKAGE, instruction_set="avx2")
    run(*command, ATEN_CPU_CAPABILITY="avx2", **sanitizer_variables())
