"""Offsets and indices past 2^31. The inputs take 4 GiB, and a result as much again."""

import pytest
import torch
from support import ops

LENGTH = 2**31 + 2**16
SPIKE = 2**31 + 12_345


@pytest.fixture
def spike(device):
    x = torch.zeros(LENGTH, dtype=torch.bfloat16)
    x[SPIKE] = 64
    return x


@pytest.mark.large
def test_reductions_and_maps(spike):
    assert [t.item() for t in ops.reduce_max(spike)] == [64, SPIKE]
    assert ops.reduce_max(spike.view(-1, 64), [0])[1][SPIKE % 64] == SPIKE // 64
    assert ops.reduce_max(spike.view(-1, 4096), [1])[1][SPIKE // 4096] == SPIKE % 4096
    for normalize in (ops.softmax, ops.l2_normalize):
        assert normalize(spike, [0])[SPIKE - 1 : SPIKE + 2].round().tolist() == [0, 1, 0]
    _, variance = ops.group_norm_(spike.view(1, 2, -1), 1, eps=0.0)
    assert variance.item() == pytest.approx(64**2 / LENGTH, rel=1e-5)
    assert spike[SPIKE].item() == pytest.approx(LENGTH**0.5, rel=2**-7)
