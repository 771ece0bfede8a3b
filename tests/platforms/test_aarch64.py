"""The ordinary tests, with the CPU engine and its kernels built for aarch64 and run under QEMU.

QEMU shows results. It shows neither speed nor ARM's weaker ordering of memory between threads.
"""

import platform
import re
import signal
import sys

import pytest
from processes import ROOT, attempt, pytest_command, run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="starts from x86-64")
PACKAGE = "build/aarch64"
KERNELS = sorted(ROOT.glob("csrc/cpu/kernels/*.cpp"))
TESTS = [
    "test_properties.py",
    "test_hard_cases.py",
    "test_linear.py::test_sums_keep_24_bits",
    "test_stores.py::test_results_are_rounded_to_nearest_even",
    "test_truncated_normal.py::test_matches_tensorflow",
    "test_truncated_normal.py::test_the_float32_stream_never_changes",
    "test_determinism.py::test_every_thread_flushes_subnormals_if_the_caller_does",
    "test_determinism.py::test_the_extrema_see_subnormals_even_if_the_caller_flushes_them",
]


def test_op_tests_pass_and_reach_every_kernel(tmp_path):
    tests = [f"tests/{name}" for name in TESTS]
    command = pytest_command(*tests, package=PACKAGE, instruction_set="aarch64")
    record = tmp_path / "kernels"
    run(*command, OMP_NUM_THREADS=2, NORMOPS_AARCH64_RECORD=record)
    events = [line.split() for line in record.read_text().splitlines()]
    existing = {kernel for event, kernel in events if event == "exists"}
    assert existing
    assert existing == {kernel for event, kernel in events if event == "ran"}


def test_a_server_that_dies_ends_the_tests():
    script = (
        "import os, signal, torch, torch_normops; x = torch.ones(3); torch.ops.normops.amax(x); "
        "server = int(open(f'/proc/self/task/{os.getpid()}/children').read()); "
        "os.kill(server, signal.SIGKILL); torch.ops.normops.amax(x)"
    )
    result = attempt(sys.executable, "-c", script, cwd=ROOT / PACKAGE)
    assert result.returncode == -signal.SIGABRT, result.stdout
    assert "the server has ended" in result.stdout


@pytest.mark.parametrize("source", KERNELS, ids=lambda path: path.name)
def test_kernels_use_neon(source):
    assembly = run("aarch64-linux-gnu-objdump", "-d", f"{PACKAGE}/kernels/{source.stem}.o")
    # Top-k compares the elements' bits.
    operations = "cmgt|cmge" if source.stem == "topk" else "fadd|fmul|fmla|fcmgt|fcmge"
    if "dtype" in source.read_text() and source.stem != "transpose":  # no arithmetic otherwise
        for lanes in ["4s"] if source.stem == "accumulate" else ["4s", "2d"]:  # it has no float64
            assert re.search(rf"\b({operations})\tv\d+\.{lanes}", assembly)
