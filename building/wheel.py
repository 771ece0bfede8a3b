"""Builds a stripped manylinux wheel for the installed torch: `python -m building.wheel`."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# torch has loaded these already. A second copy in the wheel would have its own state.
_LOADED_BY_TORCH = ("libc10*.so", "libtorch*.so", "libgomp.so*", "libcudart.so*")


def _run_module(*arguments: str | Path) -> None:
    if status := subprocess.call([sys.executable, "-m", *arguments]):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser("python -m building.wheel", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="default: dist/")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as folder:
        # By way of the sdist, so that nothing from an earlier build gets in.
        _run_module("build", "--no-isolation", "--outdir", folder, ROOT)
        (wheel,) = Path(folder).glob("*.whl")
        # Without a patcher, a library that would have to be copied in is an error.
        options = ["--strip", "--patcher=none", *(f"--exclude={name}" for name in _LOADED_BY_TORCH)]
        _run_module("auditwheel", "repair", *options, "--wheel-dir", out, wheel)


if __name__ == "__main__":
    main()
