import math

import pytest
import torch
import torchscript
from selection_checks import check_topk
from support import NAN_BITS, ops, special_value, threads, views_like

import torch_normops
from torch_normops import functional

ROWS = {
    "noise": torch.randn,
    "tied": lambda *shape: torch.randn(shape).round(),
    "equal": torch.ones,
    "rising": lambda *shape: torch.randn(shape).sort().values,
    "falling": lambda *shape: torch.randn(shape).sort(descending=True).values,
    "flat": lambda *shape: 5 + torch.randn(shape) * 1e-6,
    "masked": lambda *shape: torch.randn(shape).masked_fill(torch.rand(shape) < 0.99, -math.inf),
    "in one lane": lambda *shape: torch.rand(shape) + (torch.arange(shape[-1]) % 16 == 3),
}


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 33, 128, 129, 1000, 20_011])
def test_lengths_and_counts(length, dtype, device):
    x = torch.randn(3, length).to(dtype)
    for k in {1, 2, 8, 50, 97, 256, 257, length // 9, length // 2, length - 1, length}:
        if k <= length:
            check_topk(x, k, largest=k % 2 == 0)


@pytest.mark.parametrize("kind", ROWS)
def test_kinds_of_rows(kind, dtype, device):
    for length, k in ((131, 8), (9001, 50), (9001, 300), (700, 333)):
        check_topk(ROWS[kind](2, length).to(dtype), k)


def test_ties_go_to_the_lower_index(device):
    x = (torch.arange(40) % 3 == 1).float()
    assert functional.topk(x, 3).indices.tolist() == [1, 4, 7]


@pytest.mark.parametrize("largest", [True, False])
def test_nan_beats_every_number_and_the_zeros_tie(largest, dtype, device):
    names = "0", "-0", "inf", "-inf", "least", "max", "-max", "nan", *NAN_BITS
    specials = torch.stack([special_value(name, dtype) for name in names])
    x = specials[torch.randint(len(names), (3, 600))]
    for k in (5, 250, 400, 600):
        check_topk(x, k, largest=largest)
    assert functional.topk(torch.tensor([1, math.nan]), 1, largest=largest).indices.item() == 1


@pytest.mark.parametrize("k", [7, 300])
def test_threads_share_a_long_row(k, device):
    x = torch.randn(400_003).mul(2).round()
    with threads(3):
        check_topk(x, k)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_any_layout(dim, device):
    for x in views_like(torch.randn(5, 6, 40)):
        check_topk(x, 4, dim)


def test_unsorted_gives_the_same_set(device):
    x = torch.randn(2, 900)
    loose, exact = (functional.topk(x, 300, sorted=flag).indices for flag in (False, True))
    assert torch.equal(loose.sort().values, exact.sort().values)


@pytest.mark.fallback
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_follows_a_k_that_comes_from_a_size():
    traced = torchscript.trace(lambda x: functional.topk(x, x.size(1) // 2)[0], torch.randn(2, 4))
    assert traced(torch.randn(2, 8)).shape == (2, 4)


def test_nothing_to_select():
    assert functional.topk(torch.ones(2, 3), 0).values.shape == (2, 0)
    assert functional.topk(torch.ones(0, 3), 2).indices.shape == (0, 2)


@pytest.mark.parametrize("k", [-1, 4])
def test_k_out_of_range(k):
    with pytest.raises(RuntimeError, match=f"k must be from 0 to the dim's size, 3, but got {k}"):
        ops.topk(torch.ones(2, 3), k)


def test_override_keeps_pytorchs_place_for_nan():
    ties, with_nan = (torch.arange(40) % 3 == 1).float(), torch.tensor([1, math.nan])
    with torch_normops.override():
        assert ties.topk(3).indices.tolist() == [1, 4, 7]
        assert [with_nan.topk(1, largest=end).indices.item() for end in (True, False)] == [1, 0]
