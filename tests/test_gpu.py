"""What only a real GPU can show: streams, graphs and devices. `make gpu-check` runs these."""

import pytest
import torch
from checks import with_gradients
from support import HAS_GPU, WALKS, channels_last, ops, shape_id
from test_autograd import ALL_CALLS, assert_registered_properly

from torch_normops import random

pytestmark = [pytest.mark.on_cuda, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
CALLS = {
    "softmax": lambda x: ops.softmax(x, [1]),
    "log_softmax": lambda x: ops.log_softmax(x, [1]),
    "l2_normalize": lambda x: ops.l2_normalize(x, [1]),
    "reduce_max": lambda x: ops.reduce_max(x, [1])[0],
    "amin": lambda x: ops.amin(x, [0, 2]),
    "group_norm": lambda x: ops.group_norm(x, 1, activation="silu")[0],
    "group_norm_channels_last": lambda x: ops.group_norm(channels_last(x), 1)[0],
    "truncated_normal": lambda x: x * random.truncated_normal(x.shape, (1, 2), device=x.device),
}
EVERY_WALK = pytest.mark.parametrize("shape", WALKS, ids=shape_id)
EVERY_CALL = pytest.mark.parametrize("name", CALLS)


def forward_and_backward(name, x):
    return with_gradients(CALLS[name], [x], CALLS[name](x).cos())


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@EVERY_WALK
@EVERY_CALL
def test_repeats_exactly(name, shape):
    x = torch.randn(shape, device="cuda")
    assert_same_bits(forward_and_backward(name, x), forward_and_backward(name, x))


@EVERY_WALK
@EVERY_CALL
def test_runs_on_the_current_stream(name, shape):
    source = torch.randn(shape, device="cuda")
    expected, x = forward_and_backward(name, source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # on any other stream, a kernel would still see zeros
        results = forward_and_backward(name, x.copy_(source))
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@EVERY_WALK
@EVERY_CALL
def test_can_be_captured_in_a_graph(name, shape):
    x, graph = torch.randn(shape, device="cuda"), torch.cuda.CUDAGraph()
    forward_and_backward(name, x)
    with torch.cuda.graph(graph):
        results = forward_and_backward(name, x)
    x.normal_()
    graph.replay()
    assert_same_bits(results, forward_and_backward(name, x))


@pytest.mark.parametrize(("name", "make_arguments"), ALL_CALLS)
def test_opcheck(name, make_arguments):
    with torch.device("cuda"):
        arguments = make_arguments()
    assert_registered_properly(name, arguments)


def test_a_graph_reads_key_and_counter_when_it_is_replayed():
    (key, counter), graph = random.key_counter((1, 2), "cuda"), torch.cuda.CUDAGraph()
    ops.stateless_truncated_normal([1000], key, counter)
    with torch.cuda.graph(graph):
        values = ops.stateless_truncated_normal([1000], key, counter)
    counter += 12_345
    graph.replay()
    assert_same_bits(values, ops.stateless_truncated_normal([1000], key.cpu(), counter.cpu()))


def test_tensors_on_different_devices_are_both_named():
    with pytest.raises(RuntimeError, match=r"weight .* input \(cuda:0\), but is on cpu"):
        ops.group_norm(torch.ones(1, 2, device="cuda:0"), 1, torch.ones(2))


@EVERY_CALL
def test_runs_on_the_tensors_device(name):
    x, last = torch.randn(WALKS[3]), torch.cuda.device_count() - 1
    results = forward_and_backward(name, x.cuda(last))
    assert (results[0].device.index, torch.cuda.current_device()) == (last, 0)
    assert_same_bits(results, forward_and_backward(name, x.cuda(0)))
