"""The benchmark's harness. Nothing here depends on how long anything takes."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import environment, measure, options, results, run, sweep, timing
from benchmarks.options import parse
from benchmarks.peers import PEERS
from benchmarks.report import render
from benchmarks.results import Step, Timing
from benchmarks.workloads import parse_workload, read_workloads
from torch_normops import functional
from torch_normops._check.workloads import CONTESTS

ROOT = Path(__file__).parents[1]
FORMAT_1 = ROOT / "tests/data/benchmark_format_1.json"
SMALL = "--shape softmax:4x33:1"


@pytest.fixture
def bench(capsys, monkeypatch):
    """Runs the command line with no time for timing. Returns the status and all that it printed."""
    monkeypatch.setattr(options, "_FEW_ROUNDS", 2)
    monkeypatch.setattr(measure, "fastest", lambda ways: ways[-1])
    monkeypatch.setattr(timing, "wait_for_other_threads", lambda: None)

    def bench(arguments, *paths):
        brief = [] if "--show" in arguments else ["--quick", "--seconds", "0"]
        status = run.main([*brief, *arguments.split(), *map(str, paths)])
        return status, "".join(capsys.readouterr())

    return bench


def cells(output, first):
    """The first table line that starts with this cell, by column."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    at = next(index for index, line in enumerate(lines) if line[:1] == [first])
    rule = max(index for index in range(at) if lines[index] and set(lines[index][0]) == {"-"})
    return dict(zip(lines[rule - 1], lines[at], strict=True))


def chosen(arguments):
    return run.choose_cases(parse(arguments.split()))


def test_filters_choose_the_cases():
    assert {case.workload for case in chosen("")} == set(read_workloads())
    assert [case.training for case in chosen("weights --dtype float32")] == [False]
    cases = chosen("router log_softmax --dtype bfloat16 --pass training")
    assert [case.workload.name for case in cases] == ["router", "vocabulary_log"]
    assert {(case.dtype, case.training) for case in cases} == {("bfloat16", True)}
    peers = parse(["--without", "compile,numpy"]).peers
    assert peers == ["eager", "topk_first", "onnxruntime", "tensorflow"]


@pytest.mark.parametrize("op", CONTESTS)
def test_every_op_is_checked_and_timed(bench, tmp_path, op):
    arg = "" if op.startswith(("truncated", "instance")) else "2,90" if op == "sample" else "2"
    report = tmp_path / "report.json"
    status, _ = bench(f"--shape {op}:3x4x37:{arg} --dtype bfloat16 --peers eager --json", report)
    (saved,) = results.load(report)
    assert status == 0
    assert [row.case.training for row in saved.rows] == [False, True][
        : 1 + (op not in ("truncated_normal", "sample"))
    ]
    assert all(row.error <= 1 for row in saved.rows)
    assert all(row.timings.keys() == {"ours", "floor", "eager"} for row in saved.rows)


def test_a_new_op_needs_only_its_contest(bench, monkeypatch, tmp_path):
    monkeypatch.setitem(CONTESTS, "moments", CONTESTS["var_mean"])
    status, output = bench("--shape moments:4x8:-1 --json", tmp_path / "report.json")
    assert status == 0
    assert float(cells(output, "moments")["Training"]) > 0
    (saved,) = results.load(tmp_path / "report.json")
    assert [row.traffic_bytes / row.input_bytes for row in saved.rows] == [1, 2]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        ("softmax", "softmax:4x33:1"),
        ("log_softmax", "log_softmax:4x33:1"),
        ("normalize", "l2_normalize:4x33:1"),
        ("group_norm", "group_norm_silu:2x4x33:2"),
        ("max", "max:4x33:1"),
    ],
)
def test_a_wrong_gradient_is_caught(bench, monkeypatch, function, shape):
    right = getattr(functional, function)

    def skewed(x, *args, **kwargs):
        x = x.view_as(x)
        if x.requires_grad and x.grad_fn:
            x.register_hook(lambda gradient: gradient * 1.01)
        return right(x, *args, **kwargs)

    monkeypatch.setattr(functional, function, skewed)
    status, output = bench(f"--shape {shape} --peers eager")
    assert status == 1
    assert re.findall(r"(\w+) \|$", output, re.MULTILINE)[:4] == ["result", "ok", "result", "WRONG"]


@pytest.mark.fallback
def test_a_fallback_is_never_timed_as_ours(bench, monkeypatch):
    right = functional.normalize
    monkeypatch.setattr(functional, "normalize", lambda x, dim: right(x, p=1, dim=dim))
    with pytest.raises(NotImplementedError, match="strict"):
        bench("--shape l2_normalize:4x33:1 --no-check")


def test_memory_counts_temporaries_and_what_is_kept(bench):
    name = "group_norm_silu:2x4x8192:2"
    _, output = bench(f"--shape {name} --peers eager")
    forward, training = output.split("forward and backward", 1)
    assert cells(forward, name)["peak memory"] == "1.00 / 2.00"
    assert cells(training, name)["kept"] == "1.00 / 2.00"


def test_a_peer_that_is_missing_or_lacks_the_dtype_is_shown_so(bench, monkeypatch):
    pytest.importorskip("numpy")
    monkeypatch.setitem(sys.modules, "onnx", None)
    _, output = bench(f"{SMALL} --shape max:4x33:1 --dtype bfloat16 --pass forward")
    assert cells(output, "softmax:4x33:1")["onnxruntime"] == "missing"
    assert cells(output, "max:4x33:1")["numpy"] == "cannot"
    assert "numpy: has no bfloat16" in output


@pytest.mark.parametrize("op", PEERS["onnxruntime"].ops)
def test_onnxruntime_computes_what_we_do(op):
    pytest.importorskip("onnxruntime")
    arg = "" if op.startswith("instance") else "2,3" if op.endswith("_norm") else "1,2"
    workload = parse_workload(f"{op}:2x3x4x5:{arg}")
    contest = workload.contest(torch.float32)
    for call in PEERS["onnxruntime"].calls(workload, contest):
        results = [result.view(workload.shape) for result in tree_leaves(call())]
        torch.testing.assert_close(results, tree_leaves(contest.ours()))


def test_numpy_finds_what_we_do():
    pytest.importorskip("numpy")
    workload = parse_workload("minmax:2x3x4x5:1,2")
    contest = workload.contest(torch.float32)
    (call,) = PEERS["numpy"].calls(workload, contest)
    assert [found.tolist() for found in call()] == [i.tolist() for i in contest.ours()[1::2]]


def test_a_row_that_stays_disturbed_is_listed():
    (saved,) = results.load(FORMAT_1)
    rows = [replace(saved.rows[0], waiting=0.5), *saved.rows[1:]]
    assert render(replace(saved, rows=rows)).endswith(
        "again:\n\n- rows (softmax, float32, forward)"
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("routr", "unknown routr; choose from"),
        ("--shape softmax", "expected OP:SHAPE"),
        ("--shape softmax:9999999x9999999:1", "GiB of memory"),
        ("--workloads nowhere.csv", "cannot read nowhere.csv"),
        ("weights --pass training", "nothing to run"),
        ("--sweep softmax channels", "there is no sweep"),
        ("--show pyproject.toml", "pyproject.toml"),
    ],
)
def test_bad_arguments_get_a_message(bench, arguments, complaint):
    status, output = bench(arguments)
    assert status == 2
    assert complaint in output


def test_format_1_opens_and_gives_the_summary(bench):
    status, output = bench("--show", FORMAT_1)
    assert status == 0
    assert cells(output, "rows")["GB/s"] == "8.0"
    assert "- method: back to back" in output
    family = cells(output, "Softmax, log-softmax")
    assert family["Forward"] == "4.00"  # of 2 and 8; float16 does not count
    assert family["Training"] == "1.50"
    assert family["Least ratio to any peer"] == "0.50 (onnxruntime: rows, float16, forward)"
    workload = cells(output.partition("By workload")[2], "rows")
    assert [*workload.values()][1:] == [
        *("4x1000", "4", "2.00"),
        *("2.00 / 8.00 / 32.0", "1.50 / - / -", "1.50 (onnxruntime)"),
    ]


def test_unlike_methods_are_never_merged_or_drawn_together(bench, tmp_path):
    pytest.importorskip("matplotlib")
    (old,) = results.load(FORMAT_1)
    new = replace(old, setup=old.setup | {"method": results.BETWEEN_NEIGHBOURS})
    results.save(tmp_path / "new.json", [new])
    status, output = bench("--show", FORMAT_1, tmp_path / "new.json", "--chart", tmp_path / "a.svg")
    assert output.count("### By family") == 2
    assert "WARNING: do not compare these runs" in output
    assert (status, (tmp_path / "a.svg").exists()) == (2, False)


def test_later_rows_win_and_other_setups_stay_apart():
    (first,) = results.load(FORMAT_1)
    again = replace(first, rows=[replace(first.rows[0], error=0.125)])
    other = replace(first, setup=first.setup | {"threads": "1"})
    merged, apart = results.merge([first, other, again])
    assert merged.rows == again.rows + first.rows[1:]
    assert apart == other


def test_a_report_is_added_to(bench, tmp_path):
    report = tmp_path / "report.json"
    report.write_bytes(FORMAT_1.read_bytes())
    _, printed = bench(f"{SMALL} --peers eager --json", report)
    *earlier, added = results.load(report)
    assert earlier == results.load(FORMAT_1)
    assert added.setup["method"] == "between a producer and a consumer"
    assert cells(printed, "softmax:4x33:1") == cells(bench("--show", report)[1], "softmax:4x33:1")


@pytest.mark.parametrize(
    "content",
    [
        "notes",
        "[1]",
        json.dumps({"format": results.FORMAT, "version": 2, "runs": []}),
        json.dumps({"format": results.FORMAT, "version": 1, "runs": [{}]}),
    ],
)
def test_other_files_are_not_overwritten(bench, tmp_path, content):
    path = tmp_path / "precious"
    path.write_text(content)
    status, output = bench(f"{SMALL} --json", path)
    assert (status, path.read_text()) == (2, content)
    assert "will not be overwritten" in output


def test_the_chart_replaces_only_a_chart(bench, tmp_path):
    pytest.importorskip("matplotlib")
    chart, logo = tmp_path / "chart.svg", tmp_path / "logo.svg"
    logo.write_text("<svg/>")
    statuses = [bench("--show", FORMAT_1, "--chart", path)[0] for path in (chart, chart, logo)]
    assert statuses == [0, 0, 2]
    assert ">4.0\N{MULTIPLICATION SIGN}<" in chart.read_text(encoding="utf-8")
    assert logo.read_text() == "<svg/>"


def test_sweeps_cover_their_ranges_at_and_off_powers_of_two():
    names = {(w.name, w.channels_last) for w in sweep.workloads(quick=False)}
    for axis, most in (("length", 2**24), ("inner", 4096), ("channels", 128)):
        assert {(f"{axis}={size}", False) for size in (1, 15, 16, 17, 24, most)} <= names
    assert {("channels=1", True), ("channels=128", True)} <= names


@pytest.mark.parametrize(
    ("ours", "floors", "step", "expected"),
    [
        ((2, 4, 2.5), (1, 1, 1), None, ["", "cliff 2.0x, slower than eager", ""]),
        # Neither a step that the floor takes too, nor one of the floor alone, is ours.
        ((1, 2, 2), (1, 2, 1), None, ["", "", ""]),
        # A saved step decides, if it is from the size before.
        ((1, 2), (1, 1), Step("rows", 1.1, 1.1), ["", ""]),
        ((1, 2), (1, 1), Step("rows", 0.25, 0.2), ["cliff 4.0x", ""]),
        ((1, 2), (1, 1), Step("another size", 1.1, 1.1), ["", "cliff 2.0x"]),
    ],
)
def test_a_cliff_and_a_loss_are_flagged(ours, floors, step, expected):
    row = replace(results.load(FORMAT_1)[0].rows[0], step=step)
    series = [
        replace(row, timings={"ours": Timing(a, 0), "floor": Timing(b, 0), "eager": Timing(3, 0)})
        for a, b in zip(ours, floors, strict=True)
    ]
    assert sweep.flags(series) == expected


@pytest.mark.parametrize(
    "damage",
    [
        {"step": {"before": "rows", "per_element": 0, "over_floor": 1}},
        {"step": {"before": "rows"}},
        {"timings": {name: {"seconds": "nan", "spread": 0} for name in ("ours", "floor")}},
    ],
)
def test_a_damaged_step_or_time_is_refused(bench, tmp_path, damage):
    report = json.loads(FORMAT_1.read_text())
    report["runs"][0]["rows"][0] |= damage
    (tmp_path / "report.json").write_text(json.dumps(report))
    status, output = bench("--show", tmp_path / "report.json")
    assert status == 2
    assert "damaged benchmark report" in output


def test_an_interrupted_run_keeps_its_rows(bench, monkeypatch, tmp_path):
    def measure_forward(case, settings):
        if case.training:
            raise KeyboardInterrupt
        return measure.measure(case, settings)

    monkeypatch.setattr(run, "measure", measure_forward)
    with pytest.raises(KeyboardInterrupt):
        bench(f"{SMALL} --peers eager --json", tmp_path / "report.json")
    (saved,) = results.load(tmp_path / "report.json")
    assert [row.case.training for row in saved.rows] == [False]


def test_sweep_and_scale_print_their_tables(bench, monkeypatch):
    monkeypatch.setattr(sweep, "_ELEMENTS", 64)
    monkeypatch.setattr(sweep, "sizes", lambda *_: [16, 17])
    _, output = bench("--sweep max inner")
    assert cells(output, "17")["shape"] == "1x64x17"
    _, output = bench("--scale --shape group_norm_silu:2x4x512:2")
    row = cells(output, "group_norm_silu:2x4x512:2")
    assert (row["shape"], row["result"]) == ("20x4x512", "ok")
    assert row["extra memory, eager"] == "100.0%"


@pytest.mark.slow
def test_the_process_restarts_with_the_allocator_and_instruction_set(tmp_path):
    report = tmp_path / "report.json"
    flags = f"{SMALL} --quick --peers eager --pass forward --threads 1"
    flags += " --allocator default --instruction-set baseline --json"
    command = [sys.executable, "-m", "benchmarks.run", *flags.split(), report]
    subprocess.run(command, cwd=ROOT, env=os.environ | environment.ALLOCATORS["warm"], check=True)
    setup = results.load(report)[0].setup
    assert [setup[key] for key in ("threads", "allocator", "instruction_set")] == [
        "1",
        "default",
        "baseline",
    ]


@pytest.mark.slow
def test_torch_compile_is_timed_in_both_passes(bench, tmp_path):
    assert bench(f"{SMALL} --compile-only") == (0, "")
    bench(f"{SMALL} --peers compile --json", tmp_path / "report.json")
    (saved,) = results.load(tmp_path / "report.json")
    assert [list(row.speedups) for row in saved.rows] == [["compile"], ["compile"]]
