"""The CPU kernels under AddressSanitizer and UndefinedBehaviorSanitizer.

PyTorch's allocator asks for the exact size, so every buffer ends at its last element. The masked
vector moves, which the sanitizer cannot see, meet the guard pages of test_buffer_ends.py.
"""

import sys

import pytest
from processes import (
    CAPABILITIES,
    ROOT,
    attempt,
    instruction_sets,
    pytest_command,
    run,
    sanitizer_variables,
)

PACKAGE = "build/sanitized"
TOPICS = ["properties", "buffer_ends", "hard_cases", "determinism", "stores"]


@pytest.mark.parametrize("name", sorted({"baseline", instruction_sets()[-1]}))
def test_kernels_are_clean_on(name):
    files = [f"tests/test_{topic}.py" for topic in TOPICS]
    command = pytest_command(*files, package=PACKAGE, instruction_set=name)
    run(*command, ATEN_CPU_CAPABILITY=CAPABILITIES[name], **sanitizer_variables())


def test_reading_one_element_too_many_is_reported():
    script = (
        "import ctypes, torch, torch_normops; short = torch.zeros(127); "
        "claimed = (ctypes.c_float * 128).from_address(short.data_ptr()); "
        "torch.ops.normops.amax(torch.frombuffer(claimed, dtype=torch.float32))"
    )
    result = attempt(sys.executable, "-c", script, cwd=ROOT / PACKAGE, **sanitizer_variables())
    assert "ERROR: AddressSanitizer" in result.stdout
    assert "508-byte region" in result.stdout
