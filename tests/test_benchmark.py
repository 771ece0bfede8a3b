"""The benchmark's harness. Nothing here depends on how long anything takes."""

import itertools
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import environment, measure, results, run, sweep, timing
from benchmarks.errors import InputError
from benchmarks.floor import floor_steps
from benchmarks.options import parse
from benchmarks.peers import PEERS
from benchmarks.report import render
from benchmarks.results import Step, Timing
from benchmarks.workloads import enlarged, parse_workload, read_workloads
from torch_normops import functional
from torch_normops._check.workloads import CONTESTS, Workload

ROOT = Path(__file__).parents[1]
FORMAT_1 = ROOT / "tests/data/benchmark_format_1.json"
SMALL = "--shape softmax:4x33:1"


@pytest.fixture
def bench(capsys):
    """Runs the command line with no time for timing. Returns the status and all that it printed."""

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
    assert len(chosen("")) == 3 * (2 * len(read_workloads()) - 1)  # one has no backward pass
    cases = chosen("router log_softmax --dtype bfloat16 --pass training")
    assert [case.workload.name for case in cases] == ["router", "vocabulary_log"]
    assert {(case.dtype, case.training) for case in cases} == {("bfloat16", True)}
    assert parse(["--without", "compile,numpy"]).peers == ["eager", "onnxruntime", "tensorflow"]


@pytest.mark.parametrize("op", CONTESTS)
def test_every_op_is_checked_and_timed(bench, tmp_path, op):
    arg = "" if op == "truncated_normal" else "2"
    report = tmp_path / "report.json"
    status, _ = bench(f"--shape {op}:3x4x37:{arg} --dtype bfloat16 --peers eager --json", report)
    (saved,) = results.load(report)
    assert status == 0
    assert [row.case.training for row in saved.rows] == ([False, True] if arg else [False])
    assert all(row.error <= 1 for row in saved.rows)
    assert all(row.timings.keys() == {"ours", "floor", "eager"} for row in saved.rows)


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
    workload = parse_workload(f"{op}:2x3x4x5:1,2")
    contest = workload.contest(torch.float32)
    for call in PEERS["onnxruntime"].calls(workload, contest):
        torch.testing.assert_close(call().view(workload.shape), contest.ours())


def test_numpy_finds_what_we_do():
    pytest.importorskip("numpy")
    workload = parse_workload("minmax:2x3x4x5:1,2")
    contest = workload.contest(torch.float32)
    (call,) = PEERS["numpy"].calls(workload, contest)
    assert [found.tolist() for found in call()] == [i.tolist() for i in contest.ours()[1::2]]


def test_each_way_of_the_floor_moves_every_byte():
    x, grad = torch.randn(4096), torch.randn(4096)
    copies, sums = floor_steps("softmax", x, grad)
    assert all(torch.equal(copy().abs(), x.abs()) for copy in copies)
    assert all(torch.equal(add(), x + grad) for add in sums)
    assert all(torch.equal(write(), 0 * x) for write in floor_steps("max", x, grad)[1])


def test_a_disturbed_timing_is_repeated(monkeypatch):
    waited, attempts = iter([0, 1e6, 1e6, 1e6]), iter(["disturbed", "calm"])
    monkeypatch.setattr(timing, "_seconds_waited_for_a_core", lambda: next(waited))
    monkeypatch.setattr(timing, "_take_turns", lambda *_: next(attempts))
    assert timing.time_contestants([], seconds=1, rounds=5) == ("calm", 0)


def test_a_row_that_stays_disturbed_is_listed():
    (saved,) = results.load(FORMAT_1)
    rows = [replace(saved.rows[0], waiting=0.5), *saved.rows[1:]]
    assert render(replace(saved, rows=rows)).endswith(
        "again:\n\n- rows (softmax, float32, forward)"
    )


def test_threads_are_waited_for_whenever_the_pool_changes(monkeypatch):
    log = []
    monkeypatch.setattr(timing, "wait_for_other_threads", lambda: log.append("wait"))
    pools = ["torch", "torch", "other"]
    contestants = [timing.Contestant(lambda pool=pool: log.append(pool), pool) for pool in pools]
    timing.time_contestants(contestants, seconds=0, rounds=5)
    assert set(log) == {"wait", "torch", "other"}
    assert all({a, b} != {"torch", "other"} for a, b in itertools.pairwise(log))


@pytest.mark.parametrize(
    "text",
    [
        "name,op,shape,arg,layout\nmine,softmax,2x3x4,1 2,contiguous\n",
        "\ufeffName; Op; Shape; Arg\r\n\r\nmine; Softmax; 2 X 3 X 4; -1 -2\r\n;;;\r\n",
        'My shapes\nnote\targ\tshape\top\tname\n# later\n"a, b"\t1 2\t2*3*4\tsoftmax\tmine',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_workloads_are_read_as_spreadsheets_save_them(tmp_path, text, encoding):
    path = tmp_path / "mine.csv"
    path.write_bytes((text if encoding == "utf-8" else text.lstrip("\ufeff")).encode(encoding))
    assert read_workloads(path) == [Workload("mine", "softmax", (2, 3, 4), (1, 2))]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("b,sofmax,4x8,1", "op must be one of .* but got 'sofmax'"),
        ("b,softmax,4x0,1", "shape must be .* but got '4x0'"),
        ("b,max,1.00E+07,0", "shape must be"),
        ("b,softmax,4,8,1,contiguous", "there are 6 cells for 5 columns"),
        ("b,softmax,4x8,2", r"arg must be the reduced dims, .* from -2 to 1, but got \[2\]"),
        ("b,softmax,4x8,1 -1", "arg must be the reduced dims"),
        ('b,softmax,4x8,"1,0"', "arg must be integers with spaces"),
        ("b,max,4x8x2,0 2", ".* adjacent dims only"),
        ("b,group_norm,2x6x5,4", "arg must be one group count that divides the 6 channels"),
        ("b,group_norm,2x6x5,3,nhwc", "layout must be"),
        ("a,softmax,4x8,1", "the name 'a' is already taken"),
    ],
)
def test_a_bad_workload_is_refused_with_its_line(tmp_path, line, complaint):
    path = tmp_path / "mine.csv"
    path.write_text(f"name,op,shape,arg,layout\na,max,9,0,\n{line}\n")
    with pytest.raises(InputError, match=f"mine.csv, line 3: {complaint}"):
        read_workloads(path)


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
    summary = cells(output, "Softmax, log-softmax")
    assert summary["forward"] == "4.00"  # of 2 and 8; float16 does not count
    assert summary["forward and backward"] == "1.50"
    assert summary["least ratio to a peer"] == "0.50 (onnxruntime: rows, float16, forward)"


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
    assert results.load(report)[:-1] == results.load(FORMAT_1)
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


def test_a_cliff_and_a_loss_are_flagged():
    row = results.load(FORMAT_1)[0].rows[0]
    floor, eager = Timing(1, 0), Timing(3, 0)
    series = [
        replace(row, timings={"ours": Timing(ours, 0), "floor": floor, "eager": eager})
        for ours in (2.2, 2, 4, 2, 2.5)
    ]
    assert sweep.flags(series) == ["", "", "cliff 2.0x, slower than eager", "", ""]

    # Neither a step that the floor takes too, nor one of the floor alone, is ours.
    series = [
        replace(row, timings={"ours": Timing(ours, 0), "floor": Timing(floor, 0)})
        for ours, floor in ((2, 1), (4, 2), (4, 1))
    ]
    assert sweep.flags(series) == ["", "", ""]


@pytest.mark.parametrize(
    ("before", "ratios", "expected"),
    [
        ("rows", (1.1, 1.1), ["", ""]),
        ("rows", (3, 4), ["", "cliff 3.0x"]),
        ("rows", (0.25, 0.2), ["cliff 4.0x", ""]),
        ("rows", (0.25, 1), ["", ""]),
        ("another size", (1.1, 1.1), ["", "cliff 2.0x"]),
    ],
)
def test_a_step_timed_side_by_side_decides(before, ratios, expected):
    row = results.load(FORMAT_1)[0].rows[0]
    first, second = (
        replace(row, timings={"ours": Timing(ours, 0), "floor": Timing(1, 0)}) for ours in (2, 4)
    )
    assert sweep.flags([first, replace(second, step=Step(before, *ratios))]) == expected


def test_a_step_is_per_element_and_over_the_floor(monkeypatch):
    timings = [Timing(seconds, 0) for seconds in (2, 1, 24, 3)]
    monkeypatch.setattr(measure, "time_contestants", lambda *_: (timings, 0.5))
    before, case = chosen("--shape max:4x8:1 --shape max:4x16:1 --dtype float32 --pass forward")
    row = replace(results.load(FORMAT_1)[0].rows[0], case=case)
    row = measure.with_step_from(before, row, measure.Settings("cpu", [], 0, 5, check=False))
    assert (row.step, row.waiting) == (Step("max:4x8:1", per_element=6, over_floor=4), 0.5)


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


def test_a_sweep_saves_the_steps_within_each_series(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "_ELEMENTS", 64)
    monkeypatch.setattr(sweep, "sizes", lambda *_: [1, 2, 5])
    bench("--sweep max --json", tmp_path / "report.json")
    (saved,) = results.load(tmp_path / "report.json")
    befores = [row.step and row.step.before for row in saved.rows]
    assert befores == [None, "length=1", "length=2", None, "inner=1", "inner=2"]


def test_an_interrupted_step_keeps_its_row(bench, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sweep, "_ELEMENTS", 64)
    monkeypatch.setattr(run, "with_step_from", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bench("--sweep max inner --json", tmp_path / "report.json")
    (saved,) = results.load(tmp_path / "report.json")
    assert [row.case.workload.name for row in saved.rows] == ["inner=1", "inner=2"]


def test_sweep_and_scale_print_their_tables(bench, monkeypatch):
    monkeypatch.setattr(sweep, "_ELEMENTS", 64)
    _, output = bench("--sweep max inner")
    assert cells(output, "17")["shape"] == "1x64x17"
    _, output = bench("--scale --shape group_norm_silu:2x4x512:2")
    row = cells(output, "group_norm_silu:2x4x512:2")
    assert (row["shape"], row["result"]) == ("20x4x512", "ok")
    assert row["extra memory, eager"] == "100.0%"


def test_enlarging_keeps_what_is_reduced_unless_there_is_no_batch():
    assert enlarged(parse_workload("max:5x7:0"), 10).shape == (10, 5, 7)
    assert enlarged(parse_workload("max:5:0"), 10).shape == (50,)
    assert enlarged(parse_workload("group_norm:1x4x8:2"), 10).shape == (1, 4, 80)


@pytest.mark.slow
def test_the_process_restarts_with_the_allocator_and_instruction_set(tmp_path):
    report = tmp_path / "report.json"
    flags = f"{SMALL} --quick --threads 1 --allocator default --instruction-set baseline --json"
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
