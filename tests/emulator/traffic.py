"""Launches and bytes, as the emulation counts them. test_kernels.py runs these on its H100."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from support import channels_last, ops

from benchmarks.thresholds import thresholds
from torch_normops._library import LIBRARY

COUNTERS = ["launches", "blocks", "loaded", "stored", "parameter_loads"]


def traffic_of(call, x):
    """The bytes that are loaded and stored are for each element of `x`."""
    totals = ctypes.CDLL(str(LIBRARY)).normops_emulator_traffic
    totals.restype = ctypes.POINTER(ctypes.c_int64 * len(COUNTERS))
    before = list(totals().contents)
    call(x)
    counts = {name: b - a for name, a, b in zip(COUNTERS, before, totals().contents, strict=True)}
    return SimpleNamespace(
        **counts | {name: counts[name] / x.numel() for name in ("loaded", "stored")}
    )


def group_norm(x, groups=2, op=ops.group_norm):
    return op(x, groups, *torch.ones(2, x.size(1)))[0]


def test_a_group_of_80_kb_is_read_once():
    traffic = traffic_of(group_norm, torch.ones(1, 20, 4096, dtype=torch.bfloat16))
    assert (traffic.launches, traffic.loaded, traffic.stored) == (1, 2, 2)


def test_a_cluster_reads_a_group_of_1_mb_once():
    with thresholds()["most_cluster_blocks"].set_to(8):
        traffic = traffic_of(group_norm, torch.ones(1, 8, 2**16))
    assert (traffic.launches, traffic.loaded, traffic.stored) == (1, 4, 4)


@pytest.mark.parametrize("call", [lambda x: group_norm(x, 1), lambda x: ops.softmax(x, [1, 2])])
def test_a_split_row_of_few_chunks_takes_two_launches(call):
    traffic = traffic_of(call, torch.ones(1, 4, 2**17))
    assert (traffic.launches, traffic.loaded, traffic.stored) == (2, 8, 4)


def test_a_thread_loads_a_channels_parameters_once():
    x = torch.ones(1, 16, 4096)
    threads = x.nbytes // 128
    assert traffic_of(group_norm, x).parameter_loads == 2 * threads


@pytest.mark.parametrize(("layout", "reads"), [(torch.clone, 1), (channels_last, 2)])
def test_autocast_reads_16_bits_where_they_lie(layout, reads):
    x = layout(torch.ones(1, 8, 4096, dtype=torch.bfloat16)).requires_grad_()
    traffic = traffic_of(lambda x: group_norm(x, op=ops._widened_group_norm), x)
    assert (traffic.loaded, traffic.stored) == (2 * reads, 4)
    y = group_norm(x, op=ops._widened_group_norm)
    traffic = traffic_of(y.backward, torch.ones_like(y))
    assert (traffic.loaded, traffic.stored) == (6 * reads, 2)


def test_a_residual_norm_reads_each_addend_once_in_one_launch():
    traffic = traffic_of(
        lambda x: ops.add_rms_norm(x, x, [1]), torch.ones(4, 4096, dtype=torch.bfloat16)
    )
    assert (traffic.launches, traffic.loaded, traffic.stored) == (1, 4, 4)


@pytest.mark.parametrize(("has_bias", "launches", "loaded"), [(False, 1, 8), (True, 3, 16)])
def test_a_layer_norm_reads_again_only_for_its_parameters_gradients(has_bias, launches, loaded):
    x, bias = torch.ones(4, 4096, requires_grad=True), torch.ones(4096, requires_grad=True)
    y = ops.layer_norm(x, [1], None, bias if has_bias else None)
    traffic = traffic_of(y.backward, torch.ones_like(y))
    assert (traffic.launches, traffic.loaded, traffic.stored) == (launches, loaded, 4)


def test_log_probs_read_the_logits_once_each_way():
    x = torch.ones(2, 2**17, dtype=torch.bfloat16, requires_grad=True)

    def forward(x):
        return ops.log_probs(x, torch.zeros(2).long(), [1], entropy=True)[2]

    traffic = traffic_of(forward, x)
    assert (traffic.launches, traffic.loaded, traffic.stored) == (2, 2, 0)
    entropy = forward(x)
    traffic = traffic_of(lambda _: entropy.backward(torch.ones(2)), x)
    assert (traffic.launches, traffic.loaded, traffic.stored) == (1, 2, 2)


def test_channels_last_moves_whole_packs():
    """Only those are counted, so an element that went on its own would be missing."""
    x = channels_last(torch.ones(1, 320, 1024, dtype=torch.bfloat16))
    traffic = traffic_of(lambda x: group_norm(x, 32), x)
    assert (traffic.launches, traffic.loaded, traffic.stored) == (3, 4, 2)
