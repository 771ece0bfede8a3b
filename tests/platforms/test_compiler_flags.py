"""The baseline kernels under flags that a user or a distribution may add."""

import os
import platform

import pytest
from processes import run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86-64's flags")


@pytest.mark.parametrize("flag", ["-march=x86-64-v2", "-mavx", "-mfma"])
def test_a_set_between_the_baseline_and_avx2_compiles(flag):
    options = "-std=c++17", "-fsyntax-only", "-Wno-psabi", "-Icsrc", "-DNORMOPS_ISA=baseline"
    # This kernel uses all of cpu/simd/.
    printed = run(os.environ.get("CXX", "c++"), *options, flag, "csrc/cpu/kernels/softmax.cpp")
    assert printed == ""
