"""The CPU transposes short rows for their extrema, and finds those of long rows on their bits."""

import math

import pytest
import torch
from checks import check_extrema

pytestmark = pytest.mark.kernel
CONTESTS = [
    (-2, -1),
    (-1, -0.0),
    (-0.0, 0.0),
    (0.0, 1),
    (-1, 1),
    (1, math.inf),
    (math.inf, math.nan),
]
# Every tiny length, every remainder of a block, and both sides of where the walk changes.
SHORT = [*range(1, 26), 31, 32, 39, 40, 63, 64, 71, 72, 95, 96, 97, 191, 192]


@pytest.mark.parametrize(("rest", "winner"), CONTESTS)
def test_the_winner_at_every_position_of_a_short_row(rest, winner, dtype):
    for length in SHORT:
        x = torch.full((length + 35, length), rest, dtype=dtype)
        rows = torch.arange(len(x))
        x[rows, rows % length] = winner
        x[::2, -1] = winner
        check_extrema(x, [1])
        check_extrema(-x, [1])


@pytest.mark.parametrize("intruder", [math.inf, -math.inf, math.nan])
def test_a_short_row_ignores_the_next_one(intruder, dtype):
    for length in SHORT:
        x = torch.randn(50, length, dtype=dtype)
        x[1::3] = intruder
        check_extrema(x, [1])


@pytest.mark.parametrize("length", [193, 257, 513, 767, 768, 769, 1025, 1055])
@pytest.mark.parametrize(("rest", "winner"), CONTESTS)
def test_the_winner_at_every_position(rest, winner, length, dtype):
    x = torch.full((length, length), rest, dtype=dtype).fill_diagonal_(winner)
    x[:, -1] = winner  # a tie, in the vector that overlaps the one before
    check_extrema(x, [1])
    check_extrema(-x, [1])


def test_the_first_nan_wins_whatever_its_sign_and_payload(dtype):
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    least = torch.tensor([math.inf, -math.inf], dtype=dtype).view(bits) + 1
    nans = torch.cat([least, torch.tensor([torch.iinfo(bits).max, -1], dtype=bits)]).view(dtype)
    x = torch.randn(16, 70_000, dtype=dtype)
    x[:, 40_000] = nans.repeat(4)
    x[:, 40_001] = x[:, 69_000] = nans.repeat_interleave(4)
    check_extrema(x, [1])
