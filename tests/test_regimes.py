"""Each op in each of the ways in which the GPU can walk its input, once.

`make gpu-check` starts with these and runs them under compute-sanitizer, and the emulation asserts
that they reach every regime.
"""

import pytest
import torch
from checks import (
    check_extrema,
    check_group_norm,
    check_l2_normalize,
    check_softmax,
    check_truncated_normal,
    check_variance,
    check_widened_group_norm,
)
from logit_checks import check_both_kinds_of_log_probs
from norm_checks import check_both_norms
from selection_checks import check_selection
from support import LAYOUTS, at_odd_offset, ops, shape_id

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"]),
    pytest.mark.parametrize("place", [torch.clone, at_odd_offset], ids=["aligned", "offset"]),
]
ROWS = [(40, 8, 1), (9, 197, 1), (5, 512, 1), (3, 5001, 1), (2, 40_001, 1), (1, 530_001, 1)]
COLUMNS = [(70, 7, 1), (3, 6, 40), (2, 150, 131), (1, 1500, 261), (1, 1200, 256)]
GROUP_NORMS = [
    *[(3, 6, 1), (3, 2, 7), (2, 2, 256), (2, 32, 49), (2, 40, 256), (1, 2, 3001)],
    *[(1, 160, 256), (1, 20, 4099), (1, 2, 530_001)],
]


@pytest.mark.parametrize("shape", ROWS + COLUMNS, ids=shape_id)
def test_reductions(shape, kind, place):
    x = place(torch.randn(shape).to(kind))
    check_softmax("softmax", x, [1])
    check_softmax("log_softmax", x, [1])
    check_l2_normalize(x, [1])
    check_extrema(x, [1])
    check_variance(x, [1])
    check_both_norms(x, [1])
    check_both_kinds_of_log_probs(x, [1])


@pytest.mark.parametrize("shape", [(9, 21), (3, 1001), (2, 20_001)], ids=shape_id)
def test_selection(shape, kind, place):
    check_selection(place(torch.randn(shape).to(kind)), shape[1] // 20)


@LAYOUTS
@pytest.mark.parametrize("shape", GROUP_NORMS, ids=shape_id)
def test_group_norm(shape, layout, kind, place):
    x = layout(torch.randn(shape).to(kind))
    x = place(x) if x.is_contiguous() else place(x.mT.contiguous()).mT
    check_group_norm(x, 2, *torch.randn(2, shape[1]), activation="silu")
    # Without the input's gradient, a group is only summed.
    weight = torch.ones(shape[1], requires_grad=True)
    grad = torch.randn(shape).to(kind)
    ops.group_norm(x, 2, weight)[0].backward(grad)
    expected = check_group_norm(x, 2, weight.detach(), grad=grad)[2]
    torch.testing.assert_close(weight.grad, expected, rtol=0, atol=1e-4 * expected.abs().max())
    if kind.itemsize == 2:
        check_widened_group_norm(x, 2, *torch.randn(2, shape[1]))


def test_truncated_normal(kind, place):
    check_truncated_normal([5001], 1, 2, kind, offset=0 if place is torch.clone else 3)
