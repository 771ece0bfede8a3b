"""The CPU finds the extrema of long rows on their bits, a block at a time."""

import math

import pytest
import torch
from checks import check_extrema

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("length", [193, 257, 513, 767, 768, 769, 1025, 1055])
@pytest.mark.parametrize(
    ("rest", "winner"),
    [(-2, -1), (-1, -0.0), (-0.0, 0.0), (0.0, 1), (-1, 1), (1, math.inf), (math.inf, math.nan)],
)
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
