"""Loading, the self-check, the benchmark and the examples."""

import doctest
import importlib
import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_normops
from torch_normops import __main__ as self_check
from torch_normops import functional

ROOT = Path(__file__).parents[1]
MODULES = [m.name for m in pkgutil.walk_packages(torch_normops.__path__, "torch_normops.")]


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        (
            {"torch": "2.0.1+cpu", "library": "_C.so"},
            "was built for torch 2.0.1+cpu, but this is torch",
        ),
        ({"torch": torch.__version__, "library": "__init__.py"}, "could not be loaded"),
        (None, "has not been built"),
    ],
)
def test_unusable_build_says_how_to_rebuild(record, complaint, tmp_path):
    package = tmp_path / "torch_normops"
    shutil.copytree(
        torch_normops.__path__[0], package, ignore=shutil.ignore_patterns("*.so", "*.json")
    )
    if record:
        (package / "_build.json").write_text(json.dumps(record))
    error = python("-c", "import torch_normops", cwd=tmp_path).stderr.partition("\nImportError: ")[
        2
    ]
    assert complaint in error
    assert "pip install --no-build-isolation" in error


def test_self_check_passes(capsys):
    assert self_check.main(seconds_per_row=0) == 0
    output = capsys.readouterr().out
    for fact in (torch.__version__, "instruction set", "threads", "CUDA", "truncated_normal"):
        assert fact in output


def test_self_check_fails_on_a_wrong_result(capsys, monkeypatch):
    right = functional.normalize
    monkeypatch.setattr(functional, "normalize", lambda x, dim: right(x, dim=dim) * 1.0001)
    assert self_check.main(seconds_per_row=0) == 1
    assert re.search(r"^l2_normalize .* WRONG$", capsys.readouterr().out, re.MULTILINE)


def test_benchmark_runs_the_workloads_that_are_named():
    result = python("-m", "benchmarks.run", "router", "unet_mid", "--seconds", "0", cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^(\w+) .* ok$", result.stdout, re.MULTILINE) == ["unet_mid", "router"]


@pytest.mark.fallback
def test_docstring_examples():
    results = [
        doctest.testmod(
            importlib.import_module(name),
            extraglobs={"torch": torch, "torch_normops": torch_normops},
            optionflags=doctest.ELLIPSIS,
        )
        for name in MODULES
        if name != "torch_normops._C"
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 0


def test_readme_example():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["y"].shape == names["x"].shape
