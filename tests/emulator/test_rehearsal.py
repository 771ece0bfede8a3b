"""The GPU check from end to end, on the emulated kernels and on the CPU's."""

import json
import os
import sys

import pytest
from processes import ROOT, attempt, sanitizer_variables

from benchmarks.workloads import named, read_workloads

CASES = "tests/emulator/rehearsal_cases.py"
# Runs its command, as the real one does, and then reports what it is told to.
SANITIZER = """#!/bin/sh
tool=$2
while [ "$1" != all ]; do shift; done
shift
"$@" || exit
[ "$tool" != "$FAULTY_TOOL" ] || { echo "========= Invalid __global__ read"; exit 1; }
"""


@pytest.fixture
def check(tmp_path):
    """Returns the finished process and its report."""
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    (tmp_path / "own.csv").write_text("name,op,shape,arg,layout\nsmall,softmax,4x40,1,contiguous\n")

    def run_check(*arguments, package=".", workers=1, **variables):
        result = attempt(
            *(sys.executable, "tests/gpu_check", *arguments, "--device", "cpu"),
            *("--package", package, "--workers", workers, "--peers", "eager"),
            *("--tests", CASES, "--workloads", tmp_path / "own.csv"),
            OUT=tmp_path / "out",
            PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
            **variables,
        )
        return result, (tmp_path / "out/report.md").read_text()

    return run_check


def test_every_stage_passes_and_leaves_at_most_eight_files(check, tmp_path):
    result, report = check(package="build/emulated", **sanitizer_variables())
    assert result.returncode == 0, result.stdout
    assert "smoke passed, tests passed, sanitizer passed, benchmark passed" in result.stdout
    assert "emulated-cuda" in report
    assert "row_threads=64" in report
    assert json.loads((tmp_path / "out/benchmark.json").read_text())
    assert len(list((tmp_path / "out").iterdir())) <= 8


@pytest.mark.parametrize("workers", [1, 2])
def test_the_first_failure_is_run_again_with_blocking_launches(workers, check):
    result, report = check("tests", workers=workers, PLANTED="failure")
    assert result.returncode == 1
    assert f"FAILED {CASES}::test_planted[cpu-with a space]" in report
    assert "blocking: 1" in report


def test_a_hang_costs_one_stage_and_loses_no_output(check, tmp_path):
    result, report = check("tests", "sanitizer", "--seconds", "40", PLANTED="hang")
    assert result.returncode == 1
    assert "tests: TIMED OUT" in report
    assert "test_bfloat16[cpu] PASSED" in (tmp_path / "out/tests.log").read_text()
    assert "## sanitizer: synccheck" in report


def test_a_sanitizers_finding_is_shown(check, tmp_path):
    result, report = check("sanitizer", FAULTY_TOOL="racecheck", REPORT=tmp_path / "my/copy.md")
    assert (tmp_path / "my/copy.md").read_text() == report
    assert result.returncode == 1
    assert "========= Invalid __global__ read" in report
    assert "racecheck: FAILED" in report
    assert "synccheck: passed" in report


def test_the_smoke_stage_times_workloads_that_exist(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/gpu_check")
    from stages import HEADLINES

    assert {workload.name for workload in named(read_workloads(), HEADLINES)} == set(HEADLINES)


def test_a_compiler_error_is_shown_in_full(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/gpu_check")
    from stages import compiler_errors
    from steps import Stage

    (tmp_path / "bad.cpp").write_text("".join(f"int a{i} = missing{i};\n" for i in range(50)))
    (tmp_path / "build.ninja").write_text(
        "rule compile\n  command = c++ -c $in\nbuild bad.o: compile bad.cpp\n"
    )
    Stage("smoke", tmp_path, 60).run(
        "build", ["ninja", "-v"], tmp_path, {}, excerpt=compiler_errors
    )
    report = (tmp_path / "report.md").read_text()
    assert all(f"missing{i};" in report for i in range(50))
    assert "build: FAILED" in report
