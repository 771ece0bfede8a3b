"""The norms' drop-ins and modules: what they add to PyTorch's, by every route."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
import torchscript
from checks import assert_same_bits, check_group_norm, with_gradients
from support import LAYOUTS, channels_last, ops, shape_id
from switching import calls, ours
from test_subclasses import Labelled, labelled
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_normops
from torch_normops import _fallback, functional, nn


def over_channels(norm, x):
    return norm(x.movedim(1, -1), (4,)).movedim(-1, 1)


def by_channel(values):
    return values[..., None, None]


def after_sum(norm, x, residual):
    return norm(x + residual), x + residual


# Ours, and the same with PyTorch alone. x is [3, 4, 5, 4], `own` is [3, 4] and `w` is [4].
PAIRS = {
    "channels first": (
        lambda x, own, w: functional.layer_norm(x, (4,), w, w.cos(), dim=1, activation="relu"),
        lambda x, own, w: F.relu(
            over_channels(F.layer_norm, x) * by_channel(w) + by_channel(w.cos())
        ),
    ),
    "two dims within": (
        lambda x, own, w: functional.rms_norm(x, (4, 5), dim=-3, eps=0.1),
        lambda x, own, w: x * (x.square().mean((1, 2), keepdim=True) + 0.1).rsqrt(),
    ),
    "AdaLN": (
        lambda x, own, w: functional.layer_norm(
            x, [4], own[:, None, None], own.cos()[:, None, None], weight_offset=1
        ),
        lambda x, own, w: (
            F.layer_norm(x, [4]) * (1 + own[:, None, None]) + own.cos()[:, None, None]
        ),
    ),
    "a shared weight and a bias for each sample": (
        lambda x, own, w: functional.rms_norm(x, [4], w, bias=own[:, None, None]),
        lambda x, own, w: F.rms_norm(x, [4], w) + own[:, None, None],
    ),
    "one sample's weight for all": (
        lambda x, own, w: functional.layer_norm(x, [4], w.view(1, 1, 1, 4)),
        lambda x, own, w: F.layer_norm(x, [4], w),
    ),
    "Gemma's": (
        lambda x, own, w: functional.rms_norm(x, [4], w, weight_offset=1.0),
        lambda x, own, w: F.rms_norm(x, [4], 1 + w),
    ),
    "residual": (
        lambda x, own, w: functional.add_layer_norm(x, x.cos(), [4], w, w.cos(), activation="silu"),
        lambda x, own, w: after_sum(lambda s: F.silu(F.layer_norm(s, [4], w, w.cos())), x, x.cos()),
    ),
    "a residual that broadcasts": (
        lambda x, own, w: functional.add_rms_norm(x, w, [5, 4]),
        lambda x, own, w: after_sum(lambda s: F.rms_norm(s, [5, 4]), x, w),
    ),
    "scale-shift": (
        lambda x, own, w: functional.group_norm(
            x, 2, own, w, weight_offset=1.0, activation="leaky_relu", negative_slope=0.3
        ),
        lambda x, own, w: F.leaky_relu(
            F.group_norm(x, 2) * by_channel(1 + own) + by_channel(w), 0.3
        ),
    ),
    "InstanceNorm": (
        lambda x, own, w: functional.instance_norm(
            x, weight=w, bias=w.cos(), activation="leaky_relu"
        ),
        lambda x, own, w: F.leaky_relu(F.instance_norm(x, weight=w, bias=w.cos())),
    ),
    "running statistics": (
        lambda x, own, w: functional.instance_norm(
            x, *own.detach()[:2].exp(), w, None, False, activation="gelu"
        ),
        lambda x, own, w: F.gelu(F.instance_norm(x, *own.detach()[:2].exp(), w, None, False)),
    ),
}
EACH_PAIR = pytest.mark.parametrize("name", PAIRS)


def results_of(call, wrap=lambda x: x):
    torch.manual_seed(0)
    leaves = [torch.randn(size).double().requires_grad_() for size in [(3, 4, 5, 4), (3, 4), 4]]
    results = tree_leaves(call(wrap(leaves[0]), *leaves[1:]))
    loss = sum(result.sin().sum() for result in results)
    return results, torch.autograd.grad(loss, leaves, allow_unused=True)


def compiled(call):
    torch.compiler.reset()
    return torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)


def under_a_mode(call):
    def wrapped(*arguments):
        with BaseTorchFunctionMode():
            return call(*arguments)

    return wrapped


def checkpointed(call):
    return lambda *arguments: checkpoint(call, *arguments, use_reentrant=False)


@EACH_PAIR
@pytest.mark.parametrize(
    "route",
    [lambda call: call, under_a_mode, checkpointed, compiled],
    ids=["plain", "mode", "checkpoint", "compiled"],
)
def test_equals_the_steps_in_pytorch(name, route):
    drop_in, stock = PAIRS[name]
    with calls() as counts:
        results = results_of(route(drop_in))
    assert_close(results, results_of(stock))
    assert ours(counts)
    assert not [op for op in counts if op.startswith("aten::") and "_norm" in op]


@EACH_PAIR
@pytest.mark.parametrize("route", [lambda call: call, checkpointed], ids=["plain", "checkpoint"])
def test_a_subclass_gets_our_kernel_and_its_class_back(name, route):
    drop_in, stock = PAIRS[name]
    with calls() as counts:
        results = results_of(route(drop_in), labelled)
    assert {type(result) for result in results[0]} == {Labelled}
    assert_close(results, results_of(stock))
    assert ours(counts)


@EACH_PAIR
@pytest.mark.fallback
def test_a_device_without_kernels_gets_the_same(name, monkeypatch):
    drop_in, stock = PAIRS[name]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(_fallback, "KERNEL_DEVICES", ())
    with calls() as counts:
        assert_close(results_of(under_a_mode(drop_in)), results_of(stock))
    assert not ours(counts)
    with torch_normops.strict(), pytest.raises(NotImplementedError, match="device cpu"):
        results_of(under_a_mode(drop_in))


@EACH_PAIR
def test_vmap_over_everything_and_per_sample_gradients(name):
    batch = [torch.randn(2, *size).double() for size in [(3, 4, 5, 4), (3, 4), (4,)]]

    def gradients(call, in_dims):
        def loss(*arguments):
            return sum(result.sin().sum() for result in tree_leaves(call(*arguments)))

        arguments = (t if d == 0 else t[0] for t, d in zip(batch, in_dims, strict=True))
        return torch.vmap(torch.func.grad(loss, (0, 2)), in_dims)(*arguments)

    for in_dims in [(0, 0, 0), (0, None, None)]:
        assert_close(*(gradients(call, in_dims) for call in PAIRS[name]))


@LAYOUTS
def test_dim_keeps_the_layout(layout):
    x = layout(torch.randn(2, 4, 3, 5))
    for result in (
        functional.layer_norm(x, [4], dim=1),
        *functional.add_rms_norm(x, x, [4], dim=1),
        functional.instance_norm(x),
    ):
        assert result.stride() == x.stride()


def test_a_float32_residual_gives_a_float32_sum():
    x, residual = torch.randn(3, 8).bfloat16(), torch.randn(3, 8)
    assert_close(
        functional.add_rms_norm(x, residual, [8]), (F.rms_norm(x + residual, [8]), x + residual)
    )


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("kind", [torch.float16, torch.float32, torch.float64], ids=str)
def test_rms_norm_takes_a_weight_of_any_dtype(kind, dtype):
    x, weight = torch.randn(3, 8).to(dtype), torch.randint(5, [8]).to(kind)
    assert_close(functional.rms_norm(x, [8], weight), F.rms_norm(x, [8], weight))


@LAYOUTS
@pytest.mark.parametrize("shape", [(3, 6, 50), (2, 4, 1), (2, 4, 17_000)], ids=shape_id)
def test_group_norm_with_parameters_for_each_sample(shape, layout, dtype, device):
    x, (weight, bias) = layout(torch.randn(shape).to(dtype)), torch.randn(2, *shape[:2]).to(dtype)
    for input in (x, torch.cat([x, x], 1)[:, : shape[1]]):
        check_group_norm(
            input, 2, weight, bias, 1e-5, "leaky_relu", weight_offset=1.0, negative_slope=0.2
        )


@pytest.mark.parametrize("pixels", [5, 9000])
def test_in_place_with_parameters_for_each_sample(pixels, device):
    values, options = torch.randn(3, 4, pixels), (2, *torch.randn(2, 3, 4), 1e-5, "relu", 1.0)
    for x in (
        values.clone(),
        values.repeat_interleave(2, -1)[..., ::2],
        values.repeat(1, 2, 1)[:, :4],
    ):
        ops.group_norm_(x, *options)
        assert_close(x, ops.group_norm(values, *options)[0])


@LAYOUTS
@pytest.mark.parametrize("shape", [(3, 4, 50), (1, 2, 17_000)], ids=shape_id)
def test_given_statistics_are_used_as_they_are(shape, layout, dtype, device):
    """A variance of 0 without eps, or an infinite one, is no reason to measure the input."""
    x, grad = (layout(t.to(dtype)) for t in torch.randn(2, *shape))
    mean, variance, weight, bias = torch.rand(4, shape[1]) + 0.5
    variance[0] = math.inf

    def stock(x, weight, bias):
        return F.silu(F.instance_norm(x, mean.double(), variance.double(), weight, bias, False))

    def drop_in(x, weight, bias):
        return functional.instance_norm(x, mean, variance, weight, bias, False, activation="silu")

    exact = with_gradients(stock, [x.double(), weight.double(), bias.double()], grad)
    for actual, expected in zip(
        with_gradients(drop_in, [x, weight, bias], grad), exact, strict=True
    ):
        eps = max(torch.finfo(actual.dtype).eps, 1e-6)
        assert_close(
            actual.double(), expected, rtol=eps, atol=10 * min(eps, 1e-6) * expected.abs().max()
        )


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_trace_of_instance_norm_serves_any_channel_count():
    traced, x = (
        torchscript.trace(lambda x: functional.instance_norm(x), torch.randn(2, 2, 5)),
        torch.randn(2, 4, 5),
    )
    assert_close(traced(x), F.instance_norm(x))


def test_with_given_statistics_the_gradient_ignores_the_inputs_size(device):
    x, ones = torch.tensor([[[1, 3e38, math.inf]]]), torch.ones(1)
    _, dx = with_gradients(
        lambda x: functional.instance_norm(x, 0 * ones, ones / 4, ones / 10, None, False, eps=0),
        [x],
        torch.ones_like(x),
    )
    assert_close(dx, torch.full_like(x, 0.2))


def test_a_subclass_adds_the_offset_in_float32():
    x, weight = torch.tensor([[3.0, 0, 0, 0]]).bfloat16().neg(), torch.full([4], 0.003).bfloat16()
    x, bias = labelled(x), torch.full([4], 2.0).bfloat16()
    y = functional.rms_norm(x, [4], weight, bias=bias, weight_offset=1.0)
    assert y[0, 0].item() == pytest.approx(-0.006, rel=0.01)


@pytest.mark.parametrize("options", [{"weight_offset": 1.0}, {"activation": "relu"}], ids=str)
def test_an_encoder_layers_fast_path_does_not_bypass_the_options(options):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(2, 3, 8)
    layer.norm1 = nn.LayerNorm(8, **options)
    assert_close(torch.no_grad()(layer.eval())(x), layer(x))


@pytest.mark.fallback
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_falls_back_with_its_activation():
    x, weight = torch.randn(3, 8), torch.randn(8)
    y = functional.layer_norm(
        torch.nested.nested_tensor([x, x[:2]]), [8], weight, weight, activation="relu"
    )
    assert_close(y[0], F.layer_norm(x, [8], weight, weight).relu())


def test_fx_traces_instance_norm_and_a_norm_of_a_constant():
    model, x = torch.nn.Sequential(nn.InstanceNorm1d(3, activation="relu")), torch.randn(3, 5)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    traced = torch.fx.symbolic_trace(lambda w: functional.rms_norm(x, [5], w, weight_offset=1.0))
    assert_close(traced(x[0]), F.rms_norm(x, [5], 1 + x[0]))


def test_constant_channels_give_zeros(device):
    assert not functional.instance_norm(torch.full((2, 3, 50), 3.3e7)).any()


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_running_statistics_follow_pytorchs(rank, momentum):
    modules = [
        getattr(package, f"InstanceNorm{rank}d")(
            4, momentum=momentum, affine=True, track_running_stats=True
        )
        for package in (nn, torch.nn)
    ]
    for training, batch in itertools.product([True, False], [[3], [], [2]]):
        x = torch.randn(*batch, 4, *[5] * rank) * 3 + 2
        assert_close(*(with_gradients(m.train(training), [x], x.cos()) for m in modules))
        assert_close(*(module.state_dict() for module in modules))


def test_an_empty_batch_leaves_the_running_statistics():
    running = torch.rand(2, 4)
    functional.instance_norm(torch.empty(0, 4, 5), *(kept := running.clone()))
    assert_same_bits(kept, running)


@pytest.mark.parametrize(
    "mistake",
    [
        {"weight": torch.ones(3)},
        {"activation": "tanh"},
        {"running_var": torch.ones(3)},
        {"momentum": None},
        {"running_var": torch.ones(4, requires_grad=True)},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_a_refused_call_leaves_the_running_statistics(mistake):
    running = {"running_mean": torch.zeros(4), "running_var": torch.ones(4)}
    with pytest.raises((RuntimeError, TypeError), match=next(iter(mistake))):
        functional.instance_norm(torch.randn(2, 4, 5), **running | mistake)
    assert not running["running_mean"].any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: functional.layer_norm(x, [4], dim=3), IndexError, r"dim must be in \[-3, 2\]"),
        (lambda x: functional.layer_norm(x, [4], dim=2), RuntimeError, "dims from 2 on, but got"),
        (lambda x: functional.layer_norm(x, [3, 1], dim=-1), RuntimeError, "normalized_shape"),
        (lambda x: functional.rms_norm(x, [3], weight_offset=1), RuntimeError, "without a weight"),
        (lambda x: functional.rms_norm(x, [3], x), RuntimeError, r"shape \[2, 1, 3\], but got"),
        (lambda x: functional.add_rms_norm(x, x, [4]), RuntimeError, "add_rms_norm: normalized_s"),
        (
            lambda x: nn.RMSNorm(3, elementwise_affine=False, weight_offset=1),
            RuntimeError,
            "weight",
        ),
    ],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchFunctionMode])
def test_mistakes(call, error, message, mode):
    with mode(), pytest.raises(error, match=message):
        call(torch.randn(2, 4, 3))


def test_the_modules_keywords():
    x = channels_last(torch.randn(2, 4, 3, 5))
    gemma = nn.RMSNorm(
        4, 1e-6, dim=1, weight_offset=1.0, activation="leaky_relu", negative_slope=0.5
    )
    assert not gemma.weight.any()
    assert_close(gemma(x), F.leaky_relu(over_channels(F.rms_norm, x), 0.5))
    assert repr(gemma).endswith(
        "activation='leaky_relu', negative_slope=0.5, dim=1, weight_offset=1.0)"
    )
    assert_close(
        nn.LayerNorm(4, dim=1, activation="relu")(x), over_channels(F.layer_norm, x).relu()
    )
    assert_close(nn.InstanceNorm2d(4, activation="relu")(x), F.instance_norm(x).relu())
