"""Loads the compiled operators, once it is clear that they were built for this torch."""

import importlib
import json
from pathlib import Path
from types import ModuleType

import torch

from torch_normops._torch_build import identify

_REBUILD = (
    "Install a wheel for this torch, or rebuild it from its source directory:\n"
    "    pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall .\n"
    "In a development checkout, run `make build`."
)


def _load(package: Path) -> tuple[ModuleType, Path, str | None]:
    """Returns the binding, the library, and the reason if that has no CUDA kernels."""
    try:
        record = json.loads((package / "_build.json").read_text())
        built_for, library = str(record["torch"]), package / record["library"]
        no_cuda = record["no_cuda"]
    except (OSError, ValueError, KeyError) as error:
        raise ImportError(f"torch_normops in {package} has not been built. {_REBUILD}") from error
    # Checked first, because a library for another torch may load and then misbehave.
    if built_for != (in_use := identify(with_cuda=no_cuda is None)):
        raise ImportError(
            f"torch_normops was built for torch {built_for}, but this is torch {in_use}. {_REBUILD}"
        )
    try:
        torch.ops.load_library(str(library))
        binding = importlib.import_module("torch_normops._direct")
    except (OSError, ImportError) as error:
        reason = error.__cause__ or error
        raise ImportError(f"torch_normops could not be loaded: {reason}. {_REBUILD}") from error
    return binding, library, no_cuda


# Each function of `direct` returns None unless the call is plain and eager: see csrc/python.
direct, LIBRARY, NO_CUDA = _load(Path(__file__).parent)
HAS_CUDA = NO_CUDA is None
ops = torch.ops.normops
