"""Sets what has to be set before the process starts, and describes what a run ran on."""

import datetime
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

import torch_normops
from benchmarks.errors import InputError
from torch_normops._library import ops

# glibc then keeps freed memory, so that the benchmark compares kernels and not page faults.
_WARM = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
ALLOCATORS = {"warm": _WARM, "default": dict.fromkeys(_WARM, "")}
# Our kernels, ATen's and Inductor's all follow the first variable.
INSTRUCTION_SETS = {
    "avx2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
    "baseline": {"ATEN_CPU_CAPABILITY": "default"},
}
_TIMING_VARIABLES = ("LD_PRELOAD", "GLIBC_TUNABLES", "OMP_WAIT_POLICY", "OMP_PROC_BIND")


def enter(allocator: str | None, instruction_set: str | None, command: Sequence[str]) -> None:
    """Replaces the process by ``python *command``, unless the choices are already in force."""
    wanted = ALLOCATORS.get(allocator or "", {}) | INSTRUCTION_SETS.get(instruction_set or "", {})
    if any(os.environ.get(name, "") != value for name, value in wanted.items()):
        kept = {name: value for name, value in os.environ.items() if name not in wanted}
        given = {name: value for name, value in wanted.items() if value}
        os.execve(sys.executable, [sys.executable, *command], kept | given)
    if allocator not in (None, _allocator()):
        raise InputError(f"--allocator {allocator} needs glibc")
    if instruction_set not in (None, ops._cpu_instruction_set()):
        raise InputError(f"this CPU has no {instruction_set}")


def describe_setup(device: str) -> dict[str, str]:
    setup = {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "cpu": _cpu_name(),
        "logical_cores": str(os.cpu_count()),
        "l3_cache": read_system_file("/sys/devices/system/cpu/cpu0/cache/index3/size") or "unknown",
        "threads": str(torch.get_num_threads()),
        "instruction_set": ops._cpu_instruction_set(),
        "allocator": _allocator(),
    }
    return setup | {name: os.environ[name] for name in _TIMING_VARIABLES if name in os.environ}


def describe_provenance() -> dict[str, str]:
    """With the version of each peer's library that has been loaded."""
    libraries = ("torch", "onnxruntime", "numpy", "tensorflow")
    return {
        "date": datetime.date.today().isoformat(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch_normops": torch_normops.__version__ + _commit(),
        **{
            name: str(module.__version__) for name in libraries if (module := sys.modules.get(name))
        },
    }


def read_system_file(path: Path | str) -> str:
    """Empty if this system has no such file, or if its thread has ended."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def _allocator() -> str:
    found = {name: os.environ.get(name, "") for name in _WARM}
    if platform.libc_ver()[0] != "glibc" or not any(found.values()):
        return "default"
    return "warm" if found == _WARM else " ".join(map("=".join, found.items()))


def _cpu_name() -> str:
    """With the family and model, since a virtual machine may hide the product's name."""
    lines = (line.partition(":") for line in read_system_file("/proc/cpuinfo").splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    if not {"model name", "cpu family", "model"} <= facts.keys():
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


@cache
def _commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
    return f" ({commit.strip()})"
