"""Views with gaps, expanded ones, and reduced dims that lie apart are read where they lie."""

import math

import pytest
import torch
from checks import (
    check_extrema,
    check_group_norm,
    check_l2_normalize,
    check_softmax,
    check_variance,
)
from logit_checks import check_both_kinds_of_log_probs
from norm_checks import check_both_norms
from support import allocations, channels_last, ops
from torch.overrides import BaseTorchFunctionMode

from torch_normops import functional

# The base's shape, the view, and the dims to reduce.
VIEWS = {
    "rows": ((5, 40, 301), lambda x: x[:, :-1], [2]),
    "last token": ((30, 3, 2003), lambda x: x[:, -1], [1]),
    "long rows": ((3, 40_003), lambda x: x[:, 2:], [1]),
    "short rows": ((90, 100, 9), lambda x: x[1:, 1:, 1:6], [2]),
    "heads": ((3, 40, 3, 8, 72), lambda x: x[:, :, 1].transpose(1, 2), [3]),
    "channels": ((4, 130, 9, 16), lambda x: x[:, 1:], [1]),
    "tall columns": ((2, 1300, 70), lambda x: x[:, :, 3:40], [1]),
    "narrow columns": ((3, 9000, 5), lambda x: x[:, :, 1:4], [1]),
    "expanded rows": ((1, 301), lambda x: x.expand(200, 301), [1]),
    "expanded columns": ((5, 1, 70), lambda x: x.expand(5, 200, 70), [1]),
    "overlapping rows": ((3000,), lambda x: x.unfold(0, 101, 3), [1]),
    "dims apart": ((3, 24, 20, 37), channels_last, [1, 2]),
    "a gap within a line": ((6, 40, 301), lambda x: x[:, :, 1:], [1, 2]),
}
EACH_VIEW = pytest.mark.parametrize("name", VIEWS)


def view_of(name, dtype):
    """With NaN wherever the view does not look."""
    shape, view, dims = VIEWS[name]
    base = torch.full(shape, math.nan, dtype=dtype)
    seen = view(torch.arange(base.numel()).view(shape)).flatten()
    base.view(-1)[seen] = torch.randn(base.numel())[seen].to(dtype)
    return view(base), dims


@EACH_VIEW
def test_results(name, dtype, device):
    x, dims = view_of(name, dtype)
    check_softmax("softmax", x, dims)
    check_softmax("log_softmax", x, dims)
    check_l2_normalize(x, dims)
    check_extrema(x, dims)
    check_variance(x, dims)
    check_both_norms(x, dims)
    check_both_kinds_of_log_probs(x, dims)


@EACH_VIEW
def test_nothing_is_copied(name):
    x, dims = view_of(name, torch.float32)
    calls = [ops.softmax, ops.l2_normalize, ops.var_mean, functional.logsumexp]
    calls += [functional.softmax] * (name != "dims apart")  # whose result must be contiguous
    calls += [ops.layer_norm] * (len(dims) == 1)
    calls += [functional.amax] * (0 not in x.stride() and name != "dims apart")
    for call in calls:
        with torch.profiler.profile() as profile:
            call(x, dims)
        assert "aten::copy_" not in {event.name for event in profile.events()}, call


def test_group_norm_with_gaps_between_samples(dtype, device):
    for pixels in (3, 49, 9001):
        x = torch.randn(3, 7, pixels).to(dtype)
        x[:, 0] = math.nan
        check_group_norm(x[:, 1:], 2, *torch.randn(2, 6), activation="silu")


def test_group_norm_does_not_copy_those():
    x = torch.randn(4, 65, 4096)[:, 1:]
    for call in (ops.group_norm, functional.group_norm):
        assert sum(allocations(lambda call=call: call(x, 8))) < 1.05 * x.nbytes
    assert torch.equal(functional.group_norm(x, 8), functional.group_norm(x.contiguous(), 8))


@pytest.mark.parametrize("name", ["softmax", "normalize", "group_norm"])
def test_a_slice_is_not_copied_under_a_mode_either(name):
    x, call = torch.randn(4, 65, 4096)[:, 1:], getattr(functional, name)
    with BaseTorchFunctionMode():
        assert sum(allocations(lambda: call(x, 2))) < 1.1 * x.nbytes
        result = call(x, 2)
    assert result.is_contiguous()
    assert torch.equal(result, call(x, 2))


@pytest.mark.parametrize("dims", [None, [0], [1], [0, 2], [1, 2], [1, 3], [0, 1, 3]], ids=str)
@pytest.mark.parametrize("distinct", [(1, 4, 5, 1), (3, 1, 5, 2), (1, 1, 5, 2)], ids=str)
def test_extrema_count_indices_through_expanded_dims(distinct, dims, device):
    check_extrema(torch.randn(distinct).expand(3, 4, 5, 2), dims)


def test_extrema_of_one_element_expanded_beyond_any_memory(device):
    value, index = ops.reduce_max(torch.tensor(3.0).expand(2**40))
    assert (value.item(), index.item()) == (3, 0)
    x = torch.tensor([[1.0], [2.0]]).expand(2, 2**40)
    assert ops.reduce_max(x)[1].item() == 2**40


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("side", [9, 48])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.group_norm(x, 1)[0],
        lambda x: (ops.group_norm_(x, 1), x)[1],
        lambda x: ops.softmax(x, [1]),
        lambda x: ops.l2_normalize(x, [1]),
        lambda x: ops.var_mean(x, [1])[0],
    ],
    ids=["group_norm", "group_norm_", "softmax", "l2_normalize", "var_mean"],
)
def test_a_sample_between_gaps_has_the_bits_that_it_has_alone(call, side, layout):
    base = torch.randn(4, 64, side, side).contiguous(memory_format=layout)
    assert torch.equal(call(base.clone()[::2])[1:], call(base.clone()[2:3]))
