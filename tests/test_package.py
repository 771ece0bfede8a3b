"""Loading, the self-check, the benchmark and the examples."""

import doctest
import importlib.util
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
from benchmarks import linear, overhead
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


def test_linear_benchmark_measures_every_way(capsys):
    linear.main(["--tokens", "9", "--classes", "70", "--dtype", "float32"])
    errors = re.findall(r"\d\.\de-\d\d", capsys.readouterr().out)
    assert len(errors) == 3 * len(linear.WAYS)
    assert max(map(float, errors)) < 1e-5


def test_overhead_benchmark_times_every_drop_in(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["overhead", "--rounds", "1"])
    overhead.main()
    rows = re.findall(
        r"^(\w+)\(.*\)(?: +[-+]?\d+\.\d\d){6}$", capsys.readouterr().out, re.MULTILINE
    )
    assert set(rows) == set(functional.__all__) - {"LogProbs", "MinMax", "minmax"}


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


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.fallback
@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_in_the_manual(page, tmp_path, monkeypatch):
    """A page's examples run in order, in one namespace."""
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    names = {"__name__": "example"}
    for example in examples:
        if missing := missing_imports(example):
            pytest.skip(f"the rest needs {missing}")
        exec(example, names)


def missing_imports(source):
    imported = re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE)
    return [name for name in imported if importlib.util.find_spec(name) is None]


def test_each_row_of_the_composition_page_names_a_test():
    page = (ROOT / "docs/composition.md").read_text()
    rows = re.findall(r"^\| (?!Feature).*", page, re.MULTILINE)
    assert rows
    for row in rows:
        file, test = re.search(r"`(\w+\.py)::(\w+)` \|$", row).groups()
        assert f"\ndef {test}(" in (ROOT / "tests" / file).read_text()
