"""Asks the compilers what they are, and refuses those that would give wrong kernels."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Literal

# Each lets a compiler assume NaN away, or regroup sums. As a linker's flag, -ffast-math makes the
# whole process flush subnormals to zero.
_FAST_MATH = re.compile(
    r"(?<![\w-])(-Ofast|--?use_fast_math|-ffp-model=(fast|aggressive)|-f(fast-math|finite-math-only"
    r"|unsafe-math-optimizations|(associative|reciprocal)-math|no-signed-zeros|no-honor-\w+))\b"
)
_FLAG_VARIABLES = "CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS"
_NO_FAST_MATH = (
    "torch_normops cannot be built with fast math, which would break its handling of NaN and "
    "infinity, its accuracy and its random stream"
)
_NO_MSVC = "torch_normops needs GCC or Clang, for vector types that MSVC lacks"


def require_compiler() -> Literal["gcc", "clang"]:
    """Goes by its predefined macros, since `c++` or a wrapper may be either one."""
    if sys.platform == "win32":
        sys.exit(f"{_NO_MSVC}. On Windows, build and use it in WSL.")
    settings = {name: os.environ.get(name, "") for name in _FLAG_VARIABLES.split()}
    for name, value in (settings | {"Python's CFLAGS": sysconfig.get_config_var("CFLAGS")}).items():
        if flag := _FAST_MATH.search(value):
            sys.exit(f"{_NO_FAST_MATH}. Remove {flag[0]} from {name}.")
    compiler = os.environ.get("CXX", "c++")
    macros = _predefined_macros(compiler)
    if "_MSC_VER" in macros or "__GNUC__" not in macros:
        sys.exit(f"{_NO_MSVC}, and {compiler!r} is neither. Set CXX to one of them.")
    if "__FAST_MATH__" in macros or macros.get("__FINITE_MATH_ONLY__") == "1":
        sys.exit(f"{_NO_FAST_MATH}. The compiler {compiler!r} turns it on. Set CXX to another.")
    return "clang" if "__clang__" in macros else "gcc"


def _predefined_macros(compiler: str) -> dict[str, str]:
    command = [*shlex.split(compiler), "-dM", "-E", "-x", "c++", os.devnull]
    try:
        asked = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"torch_normops needs GCC or Clang, but cannot run {compiler!r}: {error.strerror}")
    if asked.returncode:
        sys.exit(f"{_NO_MSVC}, but {shlex.join(command)} failed:\n{asked.stderr}")
    return dict(re.findall(r"^#define (\w+) (.*)$", asked.stdout, re.MULTILINE))


def why_no_cuda(torch_version: str, torch_cuda: str | None) -> str | None:
    """None if the CUDA kernels are to be built."""
    wanted = os.environ.get("NORMOPS_CUDA") or "auto"
    if wanted not in ("0", "1", "auto"):
        sys.exit(f"NORMOPS_CUDA must be 1 (require), 0 (disable) or auto, but is {wanted!r}")
    if wanted == "0":
        return "NORMOPS_CUDA=0 was set for the build"
    reason = (
        _why_no_nvcc(torch_cuda) if torch_cuda else f"torch {torch_version} is not a CUDA build"
    )
    if reason and wanted == "1":
        sys.exit(f"NORMOPS_CUDA=1 requires the CUDA kernels, but {reason}")
    return reason


def _why_no_nvcc(torch_cuda: str) -> str | None:
    """Decides from the tools alone, never from a visible GPU. Points CUDA_HOME at nvcc's own."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    nvcc = nvcc or (None if home else shutil.which("/usr/local/cuda/bin/nvcc"))
    if nvcc is None:
        return f"nvcc was not found {f'in {home}' if home else 'on PATH'}"
    # What is on PATH may be a wrapper, from whose location torch would guess wrongly.
    steps = subprocess.run(
        [nvcc, "--dryrun", "-E", "any.cu"], capture_output=True, text=True
    ).stderr
    major = re.search(r"__CUDACC_VER_MAJOR__=(\d+)", steps)
    if major and major[1] != torch_cuda.partition(".")[0]:
        return f"nvcc is for CUDA {major[1]}, but torch was built with {torch_cuda}"
    if not home and (root := re.search(r"^#\$ _HERE_=(.*)$", steps, re.MULTILINE)):
        os.environ["CUDA_HOME"] = str(Path(root[1]).resolve().parent)
    return None
