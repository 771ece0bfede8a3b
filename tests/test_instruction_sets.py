"""Runs the kernel tests again on each instruction set below the one that this process uses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ops

CAPABILITIES = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}
LOWER_SETS = list(CAPABILITIES)[: list(CAPABILITIES).index(ops._cpu_instruction_set())]


@pytest.mark.parametrize("name", LOWER_SETS)
def test_kernels_pass_on(name):
    def python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            env={**os.environ, "ATEN_CPU_CAPABILITY": CAPABILITIES[name]},
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
        )

    chosen = python(
        "-c", "import torch, torch_normops; print(torch.ops.normops._cpu_instruction_set())"
    )
    assert chosen.stdout.strip() == name, chosen.stderr
    tests = python("-m", "pytest", "-q", "-m", "kernel and not large", "-p", "no:cacheprovider")
    assert tests.returncode == 0, tests.stdout[-6000:] + tests.stderr[-2000:]
