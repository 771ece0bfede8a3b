"""The tests can fail: each of these bugs, planted in a copy of the source, is caught."""

import os
import shutil
import signal
from typing import NamedTuple

import pytest
from processes import CAPABILITIES, ROOT, attempt, instruction_sets, pytest_command, run

PACKAGE = f"build/planted/{os.environ.get('PYTEST_XDIST_WORKER', 'main')}"


class Bug(NamedTuple):
    file: str  # under csrc/
    right: str
    wrong: str
    source: str  # the one that is compiled again
    tests: str  # pytest's arguments
    instruction_set: str | None = None  # the widest, unless only another one has the code


BUGS = {
    "a tail of one element is dropped": Bug(
        "cpu/stages/fold.h",
        "if (next < length) {",
        "if (next + 1 < length) {",
        "cpu/kernels/softmax_backward.cpp",
        "tests/test_properties.py::test_softmax",
    ),
    "a tail is read as a whole vector": Bug(
        "cpu/stages/fold.h",
        "row.read(next, lanes)",
        "row.read(next)",
        "cpu/kernels/softmax_backward.cpp",
        "tests/test_buffer_ends.py",
    ),
    "every row takes the first one's maximum": Bug(
        "cpu/stages/fold.h",
        "givens.along_row(i)",
        "givens.along_row(first)",
        "cpu/kernels/softmax.cpp",
        "tests/test_determinism.py",
    ),
    "a column forgets its earlier bands": Bug(
        "cpu/stages/fold.h",
        "if (step > 0) {",
        "if (step > kBandRows) {",
        "cpu/kernels/l2_normalize.cpp",
        "tests/test_cpu_plans.py",
    ),
    "the last vector is computed after its input is overwritten": Bug(
        "cpu/stages/write.h",
        "store(result + last, tail);",
        "store(result + last, value(in.read(last), Place{last, kWidth<V>}));",
        "cpu/kernels/group_norm.cpp",
        "tests/test_group_norm_in_place.py",
    ),
    "streamed vectors are never stored": Bug(
        "cpu/simd/memory.h",
        "return NORMOPS_X86(stream_ps)(static_cast<float*>(to), reinterpret<Floats>(vector));",
        "return;",
        "cpu/kernels/l2_normalize.cpp",
        "tests/test_stores.py",
    ),
    "a merge of sets spills into the one that it leaves over": Bug(
        "cpu/stages/table.h",
        "first_lanes<V>(lanes_for<V>(count - i), both, own)",
        "both",
        "cpu/kernels/l2_normalize.cpp",
        "tests/test_l2_normalize.py",
    ),
    "the last short rows are read past their end": Bug(
        "cpu/kernels/transpose.cpp",
        "round_up(length, kBlockColumns<T>) - length",
        "0",
        "cpu/kernels/transpose.cpp",
        "tests/test_buffer_ends.py",
    ),
    "short rows are written past their tile": Bug(
        "cpu/kernels/transpose.cpp",
        "has_room ? target : padded",
        "target",
        "cpu/kernels/transpose.cpp",
        "tests/test_group_norm_in_place.py",
    ),
    "a gap between rows is ignored": Bug(
        "cpu/tiling.h",
        "view_of(problem_.source, problem_.strides)",
        "view_of(problem_.source, dense_)",
        "cpu/driver.cpp",
        "tests/test_gaps.py",
    ),
    "threads share their scratch": Bug(
        "cpu/driver.cpp",
        "worker * per_worker_.bytes() + offset",
        "(worker == workers_ ? worker : 0) * per_worker_.bytes() + offset",
        "cpu/driver.cpp",
        "tests/test_determinism.py",
    ),
    "a later wave forgets the sums of the earlier ones": Bug(
        "cpu/parameter_sums.h",
        "if (terms.are_first) {",
        "if (true) {",
        "cpu/driver.cpp",
        "tests/test_cpu_plans.py",
    ),
    "a tile forgets its batch's earlier sums": Bug(
        "cpu/stages/positions.h",
        "tile.opens_batch && first == 0",
        "first == 0",
        "cpu/kernels/layer_norm_backward.cpp",
        "tests/test_layer_norm.py",
    ),
    "a tile takes lines of two samples": Bug(
        "cpu/plan.cpp",
        "std::gcd(even, problem.sample_strands())",
        "even",
        "cpu/plan.cpp",
        "tests/test_layer_norm.py -k each_sample",
    ),
    "the last of tied values wins": Bug(
        "cpu/kernels/extrema_states.h",
        "~(later <= earlier)",
        "~(later < earlier)",
        "cpu/kernels/extrema.cpp",
        "tests/test_properties.py::test_extrema",
    ),
    "the variance comes from raw sums": Bug(
        "core/passes/moments.h",
        "(sum.total /",
        "(0 * sum.total /",
        "cpu/kernels/moments.cpp",
        "tests/test_group_norm_means.py",
    ),
    "a variance that overflowed is trusted": Bug(
        "core/passes/norm.h",
        "total == S{INFINITY} || ",
        "",
        "cpu/kernels/group_norm_backward.cpp",
        "tests/test_group_norm_range.py",
    ),
    "parts at different scales are merged as they are": Bug(
        "core/states/moments.h",
        "b = b.at_scale(scale);",
        "",
        "cpu/kernels/group_norm.cpp",
        "tests/test_group_norm_range.py",
    ),
    "squares overflow": Bug(
        "core/states/square_sum.h",
        "return is_between(sums.squares, 0x1p-40, 0x1p40);",
        "return is_between(sums.squares, 0x1p-40, INFINITY);",
        "cpu/kernels/l2_normalize.cpp",
        "tests/test_properties.py::test_l2_normalize",
    ),
    "scratch leaks a few bytes": Bug(
        "cpu/runtime.cpp",
        "Scratch::~Scratch() {",
        'Scratch::~Scratch() { asm volatile("" ::"r"(new char));',
        "cpu/runtime.cpp",
        "-m slow tests/test_memory.py -k growth",
    ),
    "the gradient is taken to lie as the input does": Bug(
        "ops/layout.cpp",
        "laid_out_like(grad, target)",
        "grad.defined() ? grad.contiguous() : grad",
        "operators.cpp",
        "tests/test_properties.py::test_softmax",
    ),
    "in 16-bit columns, a NaN's payload decides": Bug(
        "cpu/kernels/extrema_columns.h",
        "Bits::kInfinity + 1",
        "Bits::kMagnitude",
        "cpu/kernels/extrema.cpp",
        "tests/test_extrema_columns.py",
    ),
    "0 beats -0 in a later block": Bug(
        "cpu/kernels/extrema_rows.h",
        "later.key + Key{later.key < 0} > key + Key{key < 0}",
        "later.key > key",
        "cpu/kernels/extrema.cpp",
        "tests/test_extrema_rows.py",
    ),
    "a NaN with its sign set is missed": Bug(
        "cpu/kernels/extrema_rows.h",
        "higher(most_positive, most_negative) > kInfinity",
        "most_positive > kInfinity",
        "cpu/kernels/extrema.cpp",
        "tests/test_extrema.py::test_any_nan_beats_infinity",
    ),
    "the weight's gradient keeps the rounding of the saved mean": Bug(
        "core/passes/norm.h",
        "gh - g * mean_h;",
        "gh - 0 * g * mean_h;",
        "cpu/kernels/group_norm_backward.cpp",
        "tests/test_group_norm.py::test_weight_gradient_is_free_of_the_saved_means_rounding",
    ),
    "a chunk of -inf spoils its row": Bug(
        "core/states/exp_sum.h",
        "maximum == splat<V>(-INFINITY) ? V{} : maximum",
        "maximum",
        "cpu/kernels/softmax.cpp",
        "tests/test_hard_cases.py",
    ),
    "the gradient is projected where eps is the divisor": Bug(
        "core/states/square_sum.h",
        "floored ? V{} : state.dot * inverse",
        "state.dot * inverse",
        "cpu/kernels/l2_normalize.cpp",
        "tests/test_properties.py::test_l2_normalize",
    ),
    "bfloat16 ties round up": Bug(
        "cpu/simd/convert.h",
        "bits + 0x7FFF + ((bits >> 16) & 1)",
        "bits + 0x8000",
        "cpu/kernels/group_norm.cpp",
        "tests/test_stores.py",
        "baseline",
    ),
    "Philox drops the carry into the high word": Bug(
        "core/philox.h",
        "high + (sum < low ? 1 : 0)",
        "high",
        "cpu/kernels/truncated_normal.cpp",
        "tests/test_truncated_normal.py",
    ),
    "lanes miss a carry within a batch's last group": Bug(
        "cpu/kernels/truncated_normal.cpp",
        "static_cast<uint32_t>(groups) << Stream<S>::kGroupShift",
        "static_cast<uint32_t>(groups - 1) << Stream<S>::kGroupShift",
        "cpu/kernels/truncated_normal.cpp",
        "tests/test_truncated_normal.py",
    ),
    "a short group rejects what is just within the bound": Bug(
        "cpu/kernels/truncated_normal.cpp",
        " || kept != count_selected(magnitudes < kSurelyRejected)",
        "",
        "cpu/kernels/truncated_normal.cpp",
        "tests/test_truncated_normal.py",
    ),
    "a share's last piece is never taken": Bug(
        "cpu/shares.h",
        "while (left.begin < left.end)",
        "while (left.begin + 1 < left.end)",
        "cpu/runtime.cpp",
        "tests/test_determinism.py -k take_over",
    ),
    "a part's entropy is not moved to the line's maximum": Bug(
        "core/states/logit_sums.h",
        "multiply_add(sum, -finite_gap(gap), lesser.surprise)",
        "lesser.surprise",
        "cpu/kernels/log_probs.cpp",
        "tests/test_log_probs.py",
    ),
    "every tile has the target": Bug(
        "cpu/kernels/classes.h",
        "options.first_class + slice.tile().first_step",
        "options.first_class + slice.tile().first_step * 0",
        "cpu/kernels/log_probs_backward.cpp",
        "tests/test_log_probs.py",
    ),
    "the ties at the k-th logit have no mass": Bug(
        "cpu/kernels/sample.cpp",
        "ties_ = ties;",
        "ties_ = std::min<int64_t>(ties, 1);",
        "cpu/kernels/sample.cpp",
        "tests/test_sampling.py",
    ),
    "the saved variance is not checked": Bug(
        "ops/group_norm.cpp",
        'call.check_statistic(check, "variance", variance);',
        "",
        "operators.cpp",
        "tests/test_bad_arguments.py",
    ),
}


def outcome_with(bug):
    shutil.rmtree(ROOT / PACKAGE, ignore_errors=True)
    path = shutil.copytree(ROOT / "csrc", ROOT / PACKAGE / "csrc") / bug.file
    assert bug.right in path.read_text(), "the source has changed: plant this bug anew"
    path.write_text(path.read_text().replace(bug.right, bug.wrong, 1))
    name = bug.instruction_set or instruction_sets()[-1]
    variables = f"OUT={PACKAGE}", f"SOURCE=csrc/{bug.source}", f"SET={name}"
    run("make", "-f", "tests/planted/Makefile", *variables)
    arguments = "--exitfirst", *bug.tests.split()
    command = pytest_command(*arguments, package=PACKAGE, instruction_set=name)
    return attempt(*command, ATEN_CPU_CAPABILITY=CAPABILITIES[name], NORMOPS_TEST_SHRINK=0)


@pytest.mark.parametrize("name", BUGS)
def test_is_caught(name):
    if BUGS[name].instruction_set not in (None, *instruction_sets()):
        pytest.skip(f"this CPU cannot run {BUGS[name].instruction_set} code")
    result = outcome_with(BUGS[name])
    failed = result.returncode == pytest.ExitCode.TESTS_FAILED and "1 failed" in result.stdout
    # A stray write ends in a fault, or in glibc's abort over a damaged heap.
    assert failed or -result.returncode in (signal.SIGSEGV, signal.SIGABRT), result.stdout[-4000:]


def test_the_same_build_without_a_bug_passes():
    bug = BUGS["a tail of one element is dropped"]
    result = outcome_with(bug._replace(wrong=bug.right))
    assert result.returncode == 0, result.stdout[-4000:]
