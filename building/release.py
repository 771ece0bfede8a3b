"""The torch that the build is for, and how the package's metadata names it."""

import importlib
import importlib.metadata
import importlib.util
import re
import site
import sys
from pathlib import Path

OLDEST, NEWEST = (2, 11), (2, 16)
_OLDEST, _NEWEST, _NEXT = (
    f"{major}.{minor}" for major, minor in (OLDEST, NEWEST, (NEWEST[0], NEWEST[1] + 1))
)
SUPPORTED = f"torch>={_OLDEST},<{_NEXT}"


def require_supported_torch() -> None:
    # pip's build isolation hides the user's torch. Listing torch as a build requirement would fetch
    # another one, and the result would not load.
    if importlib.util.find_spec("torch") is None:
        sys.path += [site.getusersitepackages(), *site.getsitepackages()]
    if importlib.util.find_spec("torch") is None:
        sys.exit(
            "torch_normops is compiled against your torch, so install that first, then run: "
            "pip install --no-build-isolation ."
        )
    version = importlib.import_module("torch").__version__
    if not OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        sys.exit(
            f"torch_normops supports torch {_OLDEST} to {_NEWEST}, but this is torch {version}. "
            "It uses parts of PyTorch that change from release to release, and could give wrong "
            f'results with any other. Run: pip install "{SUPPORTED}"'
        )


def source_metadata() -> tuple[str, str]:
    """The version and the requirement of an sdist, which builds against any supported torch."""
    source = Path("torch_normops/__init__.py").read_text(encoding="utf-8")
    return re.findall(r'^__version__ = "(.*)"$', source, re.MULTILINE)[0], SUPPORTED


def binary_metadata(cuda: str | None) -> tuple[str, str]:
    """The same for a wheel. `cuda` is the version that its GPU kernels are for, if it has any."""
    # The local part is left out, since one build has +cu130 on one index and nothing on another.
    release = importlib.metadata.version("torch").partition("+")[0]
    kernels = f"cu{cuda.replace('.', '')}" if cuda else "cpu"
    return f"{source_metadata()[0]}+torch{release}.{kernels}", f"torch=={release}"
