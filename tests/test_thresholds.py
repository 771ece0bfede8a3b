"""The CUDA kernels are right with every value that the sweep may give a launch threshold."""

from contextlib import ExitStack

import pytest
import torch
from checks import (
    check_extrema,
    check_group_norm,
    check_l2_normalize,
    check_softmax,
    check_truncated_normal,
)
from logit_checks import check_log_probs
from norm_checks import check_both_norms
from support import at_odd_offset, channels_last, ops

from benchmarks.errors import InputError
from benchmarks.thresholds import HOPPER, set_to, thresholds

MOST_CHOICES = 4


@pytest.fixture(autouse=True)
def cuda_kernels(device):
    if device == "cpu" and ops._cpu_instruction_set() != "emulated-cuda":
        pytest.skip("needs a GPU or its emulation")


@pytest.mark.parametrize("turn", range(MOST_CHOICES))
@pytest.mark.parametrize("stagger", [0, 1])
def test_results_are_right_with_every_choice(turn, stagger, device):
    with ExitStack() as stack:
        for threshold in thresholds().values():
            assert threshold.default in threshold.choices
            assert len(threshold.choices) <= MOST_CHOICES
            position = (turn + stagger * threshold.index) % len(threshold.choices)
            stack.enter_context(threshold.set_to(threshold.choices[position]))
        kind = [torch.float32, torch.bfloat16][stagger]
        for shape in [
            (9, 21, 1),
            (5, 197, 1),
            (2, 5001, 1),
            (1, 70_001, 1),
            (2, 150, 131),
            (1, 700, 261),
        ]:
            x = torch.randn(shape).to(kind)
            check_softmax("softmax", x, [1])
            check_extrema(x, [1])
            check_both_norms(x, [1])
        for layout in (torch.clone, channels_last):
            x = layout(torch.randn(1, 24, 2500).to(kind))
            check_group_norm(x, 2, *torch.randn(2, 24))
        check_truncated_normal([5001], 1, 2, kind)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("place", [torch.clone, at_odd_offset], ids=["aligned", "offset"])
def test_clusters_and_early_starts(place, kind):
    with set_to(HOPPER):
        for shape in [(2, 40_000, 1), (3, 70_001, 1), (1, 530_001, 1), (1, 1200, 256)]:
            x = place(torch.randn(shape).to(kind))
            check_softmax("softmax", x, [1])
            check_softmax("log_softmax", x, [1])
            check_l2_normalize(x, [1])
            check_both_norms(x, [1])
            check_log_probs(x, 1)
            check_extrema(x, [1])
        for shape in [(2, 20, 4096), (1, 22, 4099)]:
            x = place(torch.randn(shape).to(kind))
            for source in (x, channels_last(x)):
                check_group_norm(source, 2, *torch.randn(2, shape[1]), activation="silu")


def test_another_value_is_refused(device):
    with pytest.raises(InputError, match="must be one of"), thresholds()["row_threads"].set_to(0):
        pass
