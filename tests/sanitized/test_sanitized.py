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


@pytest.mark.parametrize(
    ("length", "then", "claimed", "report"),
    [
        (127, "pass", 128, "508-byte region"),
        (102_399, "pass", 102_400, "READ of size"),
        (100_001, "del x; other = torch.zeros(100_001)", 100_001, "use-after-poison"),
    ],
    ids=["past a small tensor", "past a pooled one", "after a pooled one is freed"],
)
def test_a_stray_read_is_reported(length, then, claimed, report):
    """An overrun ends on a whole vector, since a masked move cannot be seen."""
    script = (
        f"import ctypes, torch, torch_normops; x = torch.zeros({length}); "
        f"memory = (ctypes.c_float * {claimed}).from_address(x.data_ptr()); {then}; "
        "torch.ops.normops.amax(torch.frombuffer(memory, dtype=torch.float32))"
    )
    result = attempt(sys.executable, "-c", script, cwd=ROOT / PACKAGE, **sanitizer_variables())
    assert "ERROR: AddressSanitizer" in result.stdout
    assert report in result.stdout


@pytest.mark.parametrize("access", ["read", "write"])
@pytest.mark.parametrize("first", [-1, 0, 29, 36, 37, 99])
def test_a_vector_is_reported_if_one_byte_of_it_strays(access, first):
    result = attempt(ROOT / PACKAGE / "probe", access, first, ASAN_OPTIONS="detect_leaks=0")
    strays = not 0 <= first <= 100 - 64
    assert (result.returncode != 0) == strays
    assert (f"{access.upper()} of size 64" in result.stdout) == strays
