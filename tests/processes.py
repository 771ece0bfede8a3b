"""Runs commands, and the tests themselves under other conditions, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

from support import ops

ROOT = Path(__file__).parents[1]
# What ATEN_CPU_CAPABILITY calls each instruction set, from the lowest up.
CAPABILITIES = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}


def instruction_sets():
    """Those that this CPU has, ending with the one that this process uses."""
    names, in_use = list(CAPABILITIES), ops._cpu_instruction_set()
    return names[: names.index(in_use) + 1] if in_use in names else []


def attempt(*command, cwd=ROOT, **variables):
    """The finished process, with all that it printed as `stdout`."""
    inherited = {name: value for name, value in os.environ.items() if "PYTEST_" not in name}
    return subprocess.run(
        [*map(str, command)],
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*command, **options):
    """What a command printed. It must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stdout[-8000:]}"
    return result.stdout


def pytest_command(*arguments, package=".", instruction_set=None):
    """Tests the torch_normops that is in the directory `package`, on the kernels named."""
    # Capturing the file descriptors would lose a sanitizer's last words.
    options = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    options += ["-o", f"pythonpath={package} tests ."]
    options += [f"--expect-kernels={instruction_set}"] if instruction_set else []
    return sys.executable, "-m", "pytest", *options, *arguments


def sanitizer_variables():
    """For a Python process that loads a library built with the sanitizers."""
    compiler = os.environ.get("CXX", "c++")
    # Without libstdc++ beside it, AddressSanitizer cannot intercept a throw.
    libraries = [
        run(compiler, f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(path.strip() for path in libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=2"
        ":quarantine_size_mb=16",
    }
