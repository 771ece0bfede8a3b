"""The CPU finds the indexed extrema of wide 16-bit columns on their bits."""

import math

import pytest
import torch
from checks import check_extrema
from support import ops, shape_id

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str),
]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("shift", [0, 1, -1, 127, 2**15, 2**15 + 1])
@pytest.mark.parametrize("rows", [2, 18], ids=["whole", "bands"])
def test_every_value_against_its_neighbours_and_its_negative(rows, shift, narrow):
    x = torch.stack([every_value(narrow), every_value(narrow).roll(shift)])
    x = x.repeat_interleave(rows // 2, dim=0)
    check_extrema(x, [0])
    low, argmin, high, argmax = ops.reduce_minmax(x, [0], keepdim=True)
    for value, index in ((low, argmin), (high, argmax)):
        assert torch.equal(value.view(torch.int16), x.view(torch.int16).gather(0, index))


@pytest.mark.parametrize("size", [257, 521])
@pytest.mark.parametrize(
    ("rest", "winner"), [(-math.inf, -1), (-0.0, 0.0), (-1, 1), (math.inf, math.nan)]
)
def test_the_winner_in_every_row(rest, winner, size, narrow):
    x = torch.full((size, size), rest, dtype=narrow).fill_diagonal_(winner)
    x[-1] = winner
    check_extrema(x, [0])
    check_extrema(-x, [0])


@pytest.mark.parametrize("rows", [2**15, 2**15 + 1])
def test_the_last_row_that_16_bits_can_number_and_the_next(rows, narrow):
    x = torch.zeros(rows, 256, dtype=narrow)
    x[-1] = 1
    assert ops.reduce_max(x, [0])[1].tolist() == [rows - 1] * 256


# The last leaves a tile of 3 columns, with any instruction set.
@pytest.mark.parametrize(
    "shape", [(3, 1, 259), (3, 8, 287), (2, 9, 4097), (1, 16, 511 * 4096 + 3)], ids=shape_id
)
def test_ragged_widths(shape, narrow):
    check_extrema(torch.randn(shape, dtype=narrow), [1])
