"""Every choice that the CPU's plan can make is reached by a small input, with right results."""

import pytest
import torch
from checks import (
    check_extrema,
    check_group_norm,
    check_l2_normalize,
    check_softmax,
    check_variance,
)
from cpu_plans import KEEPINGS, REGIMES, cache_of, latest_plan
from logit_checks import check_both_kinds_of_log_probs
from norm_checks import check_both_norms
from support import allocations, channels_last, ops, shape_id, threads

pytestmark = pytest.mark.kernel
# The same for vectors of 4 to 16 lanes: the regime, and whether a strand is cut.
SHAPES = {
    (9, 100, 1): ("Rows", False),
    (2, 40_000, 1): ("Rows", True),
    (70, 5, 1): ("ShortRows", False),
    (3, 30, 40): ("Columns", False),
    (2, 600, 40): ("Columns", True),
    (3, 100, 3): ("NarrowColumns", False),
    (2, 9000, 3): ("NarrowColumns", True),
}
CHECKS = {
    "softmax": lambda x: check_softmax("softmax", x, [1]),
    "log_softmax": lambda x: check_softmax("log_softmax", x, [1]),
    "l2_normalize": lambda x: check_l2_normalize(x, [1]),
    "layer_norm": lambda x: check_both_norms(x, [1]),
    "extrema": lambda x: check_extrema(x, [1]),
    "variance": lambda x: check_variance(x, [1]),
    "log_probs": lambda x: check_both_kinds_of_log_probs(x, [1]),
    "group_norm": lambda x: check_group_norm(x.mT, 1, *torch.randn(2, x.size(2)), 1e-5, "silu"),
}


@pytest.mark.parametrize("shape", SHAPES, ids=shape_id)
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CHECKS)
def test_every_op_reaches_every_regime(name, kind, shape):
    assert {regime for regime, _ in SHAPES.values()} == set(REGIMES)
    CHECKS[name](torch.randn(shape).to(kind))
    assert (latest_plan().regime, latest_plan().bands > 1) == SHAPES[shape]


@pytest.mark.parametrize(
    ("keeping", "shape", "kind"),
    [
        ("InTile", (3, 1, 500), torch.bfloat16),
        ("InResult", (1, 1, 20_000), torch.float32),
        ("InUnit", (1, 1, 20_000), torch.bfloat16),
        ("Nowhere", (2, 1, 140_000), torch.bfloat16),
    ],
    ids=KEEPINGS[1:] + KEEPINGS[:1],
)
def test_each_place_for_kept_values(keeping, shape, kind):
    x = torch.randn(shape).to(kind)
    check_softmax("softmax", x, [2])
    ops.softmax(x, [2])
    assert latest_plan().keeping == keeping
    y = ops.group_norm(x.requires_grad_(), 1, activation="silu")[0]
    y.backward(torch.ones_like(y))
    assert latest_plan().keeping == keeping
    check_group_norm(x.detach(), 1, activation="silu")


@pytest.mark.parametrize(("rows", "splits"), [(1, True), (2, False)])
def test_threads_share_a_line_only_if_there_are_too_few(rows, splits):
    with threads(2):
        check_l2_normalize(torch.randn(rows, 40_000), [1])
    assert latest_plan().splits_units == splits


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "last"])
def test_a_group_of_many_channels_is_cut_into_pieces(layout):
    x = layout(torch.randn(2, 1500, 3))
    check_group_norm(x, 1, *torch.randn(2, 1500))
    assert latest_plan().pieces > 1
    assert latest_plan().joins == x.is_contiguous()


def test_parameter_gradients_are_summed_in_waves():
    x, weight = torch.randn(70, 1024, 2), torch.randn(1024)
    check_group_norm(x, 8, weight, weight)
    ops.group_norm(x, 8, weight.requires_grad_())[0].sum().backward()
    assert latest_plan().wave_strands < 70 * 1024


@pytest.mark.parametrize(("cache", "streams"), [(2**20, False), (2**19, True), (0, False)])
def test_a_result_streams_if_the_operands_crowd_a_cache_of_known_size(cache, streams):
    with cache_of(cache):
        ops.l2_normalize(torch.ones(2**7, 2**9), [1])
    assert latest_plan().streams == streams


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: torch.ones(1, 2**21), lambda x: ops.group_norm(x, 1)),
        (lambda: channels_last(torch.ones(4, 128, 64, 64)), lambda x: ops.l2_normalize(x, [1, 2])),
    ],
    ids=["one pixel", "dims apart in memory"],
)
def test_lines_of_many_strands_take_little_scratch(make, call):
    x = make()
    assert sum(allocations(lambda: call(x))) < 1.03 * x.nbytes
