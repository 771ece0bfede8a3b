"""What only a real GPU can show: streams, graphs and devices. `make gpu-check` runs these."""

import math
import sys

import pytest
import torch
from checks import (
    assert_same_bits,
    check_extrema,
    check_group_norm,
    check_l2_normalize,
    check_softmax,
    check_truncated_normal,
    with_gradients,
)
from processes import attempt
from support import HAS_GPU, WALKS, channels_last, ops, shape_id
from test_autograd import ALL_CALLS, assert_registered_properly

from benchmarks.thresholds import HOPPER, set_to
from torch_normops import functional, random
from torch_normops._library import direct

pytestmark = [pytest.mark.on_cuda, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
CALLS = {
    "softmax": lambda x: ops.softmax(x, [1]),
    "log_softmax": lambda x: ops.log_softmax(x, [1]),
    "l2_normalize": lambda x: ops.l2_normalize(x, [1]),
    "reduce_max": lambda x: ops.reduce_max(x, [1])[0],
    "amin": lambda x: ops.amin(x, [0, 2]),
    "group_norm": lambda x: ops.group_norm(x, 1, activation="silu")[0],
    "group_norm_channels_last": lambda x: ops.group_norm(channels_last(x), 1)[0],
    "cross_entropy": lambda x: functional.cross_entropy(x, x.detach().argmin(1), reduction="none"),
    "linear_cross_entropy": lambda x: functional.linear_cross_entropy(
        x.bfloat16(), x[0, :5].bfloat16(), x.detach()[..., 0].gt(0).long()
    ),
    "topk": lambda x: functional.topk(x, 5, 1).values,
    "sample": lambda x: x[:, 0] * functional.sample(x.mT, top_k=50, top_p=0.9, seed=(1, 2)),
    "truncated_normal": lambda x: x * random.truncated_normal(x.shape, (1, 2), device=x.device),
}
# The last is split, and takes launches that follow each other.
EVERY_WALK = pytest.mark.parametrize("shape", [*WALKS, (2, 600_000, 1)], ids=shape_id)
EVERY_CALL = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True, params=[{}, HOPPER], ids=["default", "hopper"])
def features(request):
    with set_to(request.param):
        yield


def forward_and_backward(name, x):
    return with_gradients(CALLS[name], [x], CALLS[name](x).cos())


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
    assert_same_bits(values.cpu(), ops.stateless_truncated_normal([1000], key.cpu(), counter.cpu()))


def test_each_replay_of_an_unseeded_sample_draws_anew():
    logits, graph = torch.zeros(8, 50_000, device="cuda"), torch.cuda.CUDAGraph()
    functional.sample(logits)
    with torch.cuda.graph(graph):
        tokens = functional.sample(logits)
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert not torch.equal(tokens, first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("cross_entropy(x, torch.tensor([0, 3]).cuda())", "a target is out of range"),
        ("sample(x / 0)", "has NaN or +inf"),
        ("sample(x, top_p=x[:, 0] + 2)", "top_p or min_p is out of range"),
    ],
)
def test_device_side_assertions(call, message):
    """In a process of their own, since each leaves the GPU unusable."""
    script = "import torch; from torch_normops import functional; x = torch.zeros(2, 3).cuda(); "
    result = attempt(sys.executable, "-c", f"{script} functional.{call}.cpu()")
    assert result.returncode != 0
    assert message in result.stdout


def test_an_unseeded_fill_does_not_wait_for_the_device():
    x, queued = random.truncated_normal_(torch.empty(1000, device="cuda")), torch.cuda.Event()
    torch.manual_seed(1)
    torch.cuda._sleep(2_000_000_000)  # about a second
    queued.record()
    random.truncated_normal_(x)
    assert not queued.query()
    torch.manual_seed(1)
    assert_same_bits(x.cpu(), random.truncated_normal_(torch.empty(1000)))


def test_each_replay_of_an_unseeded_fill_draws_anew():
    x, graph = random.truncated_normal_(torch.empty(1000, device="cuda")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        random.truncated_normal_(x)
        with pytest.raises(ValueError, match="generator must be a CUDA one"):
            random.truncated_normal_(x, generator=torch.Generator())

    def replayed():
        graph.replay()
        return x.clone()

    torch.manual_seed(1)
    first, second = replayed(), replayed()
    assert (first != second).sum() > 990
    torch.manual_seed(1)
    assert_same_bits(replayed(), first)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)
def test_group_norm_under_autocast_keeps_no_float32_copy(kind, layout):
    x = layout(torch.randn(4, 64, 1024, device="cuda", dtype=kind)).requires_grad_()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.autocast("cuda", kind):
        y = ops.group_norm(x, 8)[0]
    assert y.dtype == torch.float32
    assert torch.cuda.max_memory_allocated() - before < 1.1 * y.nbytes


@pytest.mark.parametrize(
    ("name", "arguments", "operator"),
    [
        ("group_norm", (1, None, None, 1e-5, "silu"), CALLS["group_norm"]),
        ("softmax", (1, None), CALLS["softmax"]),
        ("log_softmax", (1, None), CALLS["log_softmax"]),
        ("normalize", (2.0, 1, 0.0), CALLS["l2_normalize"]),
        ("amin", ((0, 2), False), CALLS["amin"]),
        ("_argmax", (1, False), lambda x: ops._argmax(x, [1])),
        ("reduce_max", (1, False), lambda x: ops.reduce_max(x, [1])),
        ("reduce_minmax", (1, False), lambda x: ops.reduce_minmax(x, [1])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_direct_binding_takes_cuda_tensors(name, arguments, operator, autocast, dtype):
    """The `device` fixture is a mode, under which the binding declines every call."""
    x = torch.randn(3, 6, 40, device="cuda", dtype=dtype)
    with torch.autocast("cuda", enabled=autocast):
        assert_same_bits(getattr(direct, name)(x, *arguments), operator(x))


@pytest.mark.parametrize(("first", "second"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
@pytest.mark.parametrize("call", [ops.group_norm, functional.group_norm])
def test_tensors_on_different_devices_are_both_named(call, first, second):
    with pytest.raises(RuntimeError, match=rf"weight .* input \({first}\), but is on {second}"):
        call(torch.ones(2, 2, device=first), 1, torch.ones(2, device=second))


@EVERY_CALL
def test_runs_on_the_tensors_device(name):
    x, last = torch.randn(WALKS[3]), torch.cuda.device_count() - 1
    results = forward_and_backward(name, x.cuda(last))
    assert (results[0].device.index, torch.cuda.current_device()) == (last, 0)
    assert_same_bits([result.cuda(0) for result in results], forward_and_backward(name, x.cuda(0)))


def filling_the_card(sample, dtype):
    """With more blocks than can run at once, so that launches and clusters overlap as in use."""
    elements = 2**17 * torch.cuda.get_device_properties().multi_processor_count
    return torch.randn(-(-elements // math.prod(sample)), *sample, device="cuda").to(dtype)


@pytest.mark.parametrize(
    "sample",
    [(10,), (197,), (1024,), (4099,), (32768,), (50257,), (2**16,), (2**19,), (150, 1000)],
    ids=shape_id,
)
def test_a_full_card(sample, dtype):
    x = filling_the_card(sample, dtype)
    with x.device:
        check_softmax("softmax", x, [1])
        check_softmax("log_softmax", x, [1])
        check_l2_normalize(x, [1])
        check_extrema(x, [1])


@pytest.mark.parametrize(
    "sample", [(6, 7), (201, 1), (6003, 1), (72, 200), (64, 3000)], ids=shape_id
)
@pytest.mark.parametrize(
    "name", [name for name in CALLS if name not in ("amin", "truncated_normal")]
)
def test_a_sample_has_the_same_bits_alone_and_on_a_full_card(name, sample, dtype):
    x = filling_the_card(sample, dtype)
    alone = forward_and_backward(name, x[1:2].clone())
    assert_same_bits(alone, [result[1:2] for result in forward_and_backward(name, x)])


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(
    "sample", [(192, 49), (1280, 64), (320, 4096), (64, 79_999), (128, 2**16)], ids=shape_id
)
def test_group_norm_on_a_full_card(sample, layout, dtype):
    x = layout(filling_the_card(sample, dtype))
    with x.device:
        weight, bias = torch.randn(2, sample[0])
        check_group_norm(x, 32, weight, bias, activation="silu")


def test_truncated_normal_on_a_full_card(dtype):
    count = filling_the_card([1], dtype).numel() // 4
    with torch.device("cuda"):
        check_truncated_normal([count], 1, 2**64 - 1000, dtype, mean=0.5, std=2.0, offset=3)
