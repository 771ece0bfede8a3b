"""The self-check, the small benchmarks and the docstrings' examples."""

import doctest
import importlib
import pkgutil
import re
import sys

import pytest
import torch

import torch_normops
from benchmarks import linear, overhead
from torch_normops import __main__ as self_check
from torch_normops import functional

MODULES = [m.name for m in pkgutil.walk_packages(torch_normops.__path__, "torch_normops.")]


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


def test_linear_benchmark_measures_every_way():
    report = linear.report(["--tokens", "9", "--classes", "70", "--dtype", "float32"])
    errors = re.findall(r"\d\.\de-\d\d", report)
    assert len(errors) == 3 * len(linear.WAYS)
    assert max(map(float, errors)) < 1e-5


def test_overhead_benchmark_times_every_drop_in(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["overhead", "--rounds", "1"])
    overhead.main()
    rows = re.findall(
        r"^\| `(\w+)\(.*\)` +\|(?: +[-+]?\d+\.\d \|){4}$", capsys.readouterr().out, re.MULTILINE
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
