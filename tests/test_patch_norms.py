"""`patch` on PyTorch's other norms, and on those that it has to probe."""

import copy
import itertools
import pickle
import random
import sys
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchscript
from foreign_norms import (
    RECOGNIZED,
    ChannelNorm,
    OffsetRMSNorm,
    PlainRMSNorm,
    PromotingRMSNorm,
    UnitNorm,
)
from support import channels_last, wave
from switching import calls, is_patched, ours, randomized
from test_patch_layout import fake_cuda, on_cuda
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_normops import count_calls, patch, unpatch

X, WEIGHTS = torch.randn(2, 2, 6, 3, 6, generator=torch.Generator().manual_seed(0)) + 0.5
PYTORCHS = [nn.LayerNorm, nn.RMSNorm, partial(nn.InstanceNorm2d, affine=True)]
EVERY_NORM = pytest.mark.parametrize(
    "make", PYTORCHS + RECOGNIZED, ids=lambda make: getattr(make, "func", make).__name__
)


def with_stock(model):
    stock = copy.deepcopy(randomized(model))
    report = patch(model)
    assert not report.skipped
    return model, stock


def fused_with_stock(make):
    return with_stock(nn.Sequential(make(6), nn.SiLU()))


def results(model, x, run=lambda model, x: model(x)):
    x = x.detach().requires_grad_()
    y = run(model, x)
    return y, *torch.autograd.grad((y * WEIGHTS).sum(), [x, *model.parameters()])


def assert_same(actual, expected, tolerance=1e-5):
    for tensor, oracle in zip(actual, expected, strict=True):
        assert_close(tensor, oracle, rtol=0, atol=tolerance * oracle.abs().max().item())


def runs_fused(model):
    with calls() as counts:
        model(X)
    return bool(ours(counts)) and "aten::silu" not in counts


@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_residual_may_be_added_in_place_where_stock_keeps_a_copy(is_leaf):
    def block(norm, x):
        hidden = x.detach().bfloat16() if is_leaf else x.bfloat16()
        hidden += norm(hidden)
        return hidden.float() + x

    norm, stock = with_stock(PromotingRMSNorm(6).bfloat16())
    assert_same(results(norm, X, block), results(stock, X, block), tolerance=2**-6)


@pytest.mark.fallback
def test_instance_norm_without_eps_gives_zeros_for_a_constant_channel():
    norm, stock = with_stock(nn.InstanceNorm1d(2, eps=0.0))
    x = torch.ones(1, 2, 4)
    assert norm(x).equal(stock(x))


@EVERY_NORM
def test_values_gradients_and_strides_are_stocks(make, device):
    norm, stock = with_stock(make(6))
    x = X.to(device)
    gaps = x.repeat(1, 1, 2, 1)[:, :, :3]
    for input in (x, 1e-3 * x, 2e-13 * x, channels_last(x), x.transpose(1, 3), gaps):
        with calls() as counts:
            actual = results(norm, input)
        expected = results(stock, input)
        assert ours(counts)
        assert actual[0].stride() == expected[0].stride()
        assert_same(actual, expected)


@EVERY_NORM
def test_it_is_fused(make):
    model, stock = fused_with_stock(make)
    assert runs_fused(model)
    assert_same(results(model, X), results(stock, X))
    unpatch(model)
    assert not is_patched(model)
    assert torch.equal(model(X), stock(X))


@pytest.mark.parametrize("make", RECOGNIZED)
def test_mixed_dtypes_and_autocast_give_stocks_dtype(make):
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64
    for given, held, is_cast in itertools.product(dtypes, dtypes, [False, True]):
        norm, stock = with_stock(make(6))
        with torch.autocast("cpu", enabled=is_cast):
            try:
                expected = stock.to(held)(X.to(given))
            except RuntimeError:
                continue
            assert_same([norm.to(held)(X.to(given))], [expected], 0.03)


class FunctionalRMSNorm(PlainRMSNorm):
    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, 1e-6)


@pytest.mark.parametrize("make", [nn.LayerNorm, nn.RMSNorm, FunctionalRMSNorm, *RECOGNIZED])
@pytest.mark.filterwarnings("ignore")
def test_autocast_on_cuda_gives_stocks_dtype(make, monkeypatch):
    x = channels_last(X) if make is ChannelNorm else X  # copying a fake tensor needs CUDA
    for given, held in itertools.product([torch.float32, torch.float16], repeat=2):
        both = with_stock(make(6).to(held))
        with fake_cuda(monkeypatch):
            for module in both:
                for name, parameter in module._parameters.items():
                    module._parameters[name] = on_cuda(parameter)
            torch.set_autocast_enabled("cuda", True)  # torch.autocast wants a GPU
            try:
                actual, expected = (module(on_cuda(x.to(given))).dtype for module in both)
            finally:
                torch.set_autocast_enabled("cuda", False)
        assert actual == expected


@EVERY_NORM
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_independent(make, duplicate):
    model, stock = fused_with_stock(make)
    twin = duplicate(model)
    unpatch(randomized(model))
    assert runs_fused(twin)
    assert_close(twin(X), stock(X))


def test_a_pickle_is_probed_anew(monkeypatch):
    pickled = pickle.dumps(with_stock(PlainRMSNorm(6))[0])
    monkeypatch.setattr(PlainRMSNorm, "normalized", lambda self, x: x)
    norm = pickle.loads(pickled)
    assert not is_patched(norm)
    assert_close(norm(X), X * norm.weight)


def test_a_replica_computes_with_its_own_weight():
    norm, stock = with_stock(PlainRMSNorm(6))
    replica = norm._replicate_for_data_parallel()
    replica.weight = 2 * norm.weight
    with calls() as counts:
        assert_close(replica(hidden=X), 2 * stock(X))
    assert ours(counts) == {"rms_norm": 1}


@EVERY_NORM
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.compile(model, backend="eager", fullgraph=True, dynamic=True),
        lambda model: torch.export.export(model, (X,)).module(),
        lambda model: torchscript.trace(model, X),
    ],
    ids=["compile", "export", "jit"],
)
def test_a_graph_holds_our_operators(make, trace):
    torch.compiler.reset()
    model, stock = fused_with_stock(make)
    traced = trace(model)
    assert_close(traced(X), stock(X))
    assert runs_fused(traced)


@EVERY_NORM
def test_fx_records_stocks_nodes(make):
    assert len({torch.fx.symbolic_trace(either).code for either in fused_with_stock(make)}) == 1


@EVERY_NORM
def test_a_subclass_that_carries_metadata_gets_our_kernels(make):
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return super().__torch_function__(*args, **kwargs)

    model, stock = fused_with_stock(make)
    for x in (X, channels_last(X), X.transpose(1, 3)):
        with calls() as counts:
            y = model(x.as_subclass(Tagged))
        assert type(y) is Tagged
        assert ours(counts)
        assert y.stride() == stock(x).stride()
        assert_close(y.as_subclass(torch.Tensor), stock(x))


@EVERY_NORM
@pytest.mark.parametrize("change", ["hook", "unpatch"])
def test_a_change_between_a_checkpoints_passes(make, change):
    def run(model, x):
        y = checkpoint(model, x, use_reentrant=False)
        unpatch(model) if change == "unpatch" else model[1].register_forward_hook(lambda *_: None)
        return y

    assert_same(*(results(either, X, run) for either in fused_with_stock(make)))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *zip(PYTORCHS, ["layer_norm", "rms_norm", "instance_norm"], strict=True),
        *[(ChannelNorm, "layer_norm"), (UnitNorm, "normalize")],
    ],
)
def test_a_wrapped_function_runs(make, name, monkeypatch):
    model, stock = fused_with_stock(make)
    function = getattr(F, name)
    monkeypatch.setattr(F, name, lambda *args, **kwargs: 2 * function(*args, **kwargs))
    assert_close(model(X), stock(X))
    assert patch(copy.deepcopy(stock)).skipped == {"0": f"F.{name} has been wrapped"}


@pytest.mark.parametrize("shape", [(2, 6, 5), (6, 5)])
def test_running_statistics_move_and_serve_as_stocks(shape):
    both = with_stock(nn.InstanceNorm1d(6, track_running_stats=True))
    for training in (True, True, False):
        assert_close(*(norm.train(training)(wave(*shape)) for norm in both))
    assert_close(*(norm.state_dict() for norm in both))


def test_instance_norm_refuses_and_warns_as_stock():
    with pytest.raises(ValueError, match="expected 3D or 4D input"):
        with_stock(nn.InstanceNorm2d(6))[0](X[0, 0])
    with pytest.warns(UserWarning, match="does not match num_features"):
        with_stock(nn.InstanceNorm2d(5))[0](X)


class Unnormalized(OffsetRMSNorm):
    def normalized(self, x):
        return x


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "change",
    [
        lambda norm, _: setattr(norm, "eps", 0.3),
        lambda norm, _: setattr(norm, "weight", nn.Parameter(wave(3, 6))),
        lambda norm, _: setattr(norm, "normalized", torch.tanh),
        lambda norm, _: nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh()),
        lambda _, monkeypatch: monkeypatch.setattr(PlainRMSNorm, "normalized", lambda _, x: x),
        lambda norm, _: setattr(norm, "__class__", Unnormalized),
        lambda _, monkeypatch: monkeypatch.setattr(OffsetRMSNorm, "normalized", lambda _, x: x),
    ],
    ids=["eps", "weight", "own method", "parametrization", "base's method", "class", "override"],
)
def test_a_change_after_the_probe_takes_effect(change, is_compiled, monkeypatch):
    torch.compiler.reset()
    model, stock = fused_with_stock(OffsetRMSNorm)
    run = torch.compile(model, backend="eager") if is_compiled else model
    run(X)
    for either in (model, stock):
        change(either[0], monkeypatch)
    assert_close(run(X), stock(X))


def test_a_second_patch_probes_new_settings():
    model, stock = fused_with_stock(PlainRMSNorm)
    model[0].eps = stock[0].eps = 0.3
    assert not runs_fused(model)
    patch(model)
    assert runs_fused(model)
    assert_close(model(X), stock(X))


@pytest.mark.fallback
def test_an_input_that_was_not_probed_goes_to_the_class():
    norm, stock = with_stock(PromotingRMSNorm(6))
    with count_calls() as counts:
        for x in (X[..., :1], X[None, None], X.long()):
            assert torch.equal(norm(x), stock(x))
    assert not counts.calls
    assert counts.fallbacks == {
        ("PromotingRMSNorm", "an input of this shape or layout"): 2,
        ("PromotingRMSNorm", "dtype torch.int64"): 1,
    }
    with pytest.raises(TypeError, match="unexpected keyword argument 'input'"):
        norm(input=X)


def rms(x, eps=1e-6):
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


SEEN, TOTAL, CONFIG, EPS = [], torch.zeros(()), {"eps": 1e-6}, 1e-6


def remembering(self, x):
    SEEN.append(x)
    return x / rms(x)


def counting(self, x):
    self.count = 1
    return x / rms(x)


def without_gradient(self, x):
    with torch.no_grad():
        scale = rms(x)
    return x / scale


def with_an_import(self, x):
    from sys import float_info

    return x / rms(x, float_info.epsilon)


def by_sizes(self, x):
    dim = 1 if x.size(1) == 6 else -1
    return (self.weight * (x := x.movedim(dim, -1)) / rms(x)).movedim(-1, dim)


NO_FORMULA = "it matches none of our formulas"
BRANCHES = "it may branch on sizes, the device or the grad mode"
ON_VARIABLE = "it depends on the variable "
IMPOSTORS = {
    "scaled input": (lambda self, x: x * self.weight / rms(x * self.weight), NO_FORMULA),
    "eps outside": (lambda self, x: x / (rms(x, 0) + 1e-8), NO_FORMULA),
    "unbiased": (lambda self, x: (x - x.mean(-1, True)) / x.std(-1, keepdim=True), NO_FORMULA),
    "uncentred": (lambda self, x: x / x.std(-1, False, True), NO_FORMULA),
    "fixed width": (lambda self, x: x / (x.square().sum(-1, True) / 24 + 1e-6).sqrt(), NO_FORMULA),
    "far floor": (lambda self, x: (x / rms(x)).clamp_min(-50), NO_FORMULA),
    "only in eval": (lambda self, x: x / rms(x) * (2 if self.training else 1), NO_FORMULA),
    "pair": (lambda self, x: (x / rms(x), x), NO_FORMULA),
    "far ceiling": (lambda self, x: (x / rms(x)).clamp(max=50), "it calls aten.clamp"),
    "noise": (lambda self, x: x / rms(x) + 0 * torch.rand_like(x), "it calls aten.rand_like"),
    "detached": (lambda self, x: x / rms(x).detach(), "it calls aten.detach"),
    "data": (lambda self, x: x / rms(x.data), "it calls aten.detach"),
    "no_grad": (without_gradient, "it has a gradient of its own"),
    "in place": (lambda self, x: x.div_(rms(x)), "it writes into a tensor"),
    "global tensor": (lambda self, x: x / rms(x) + 0 * TOTAL.add_(1), ON_VARIABLE + "TOTAL"),
    "object": (
        lambda self, x: x / rms(x, self.config["eps"]),
        "it depends on its attribute config",
    ),
    "gate": (lambda self, x, gate=None: x / rms(x), "it takes other arguments than one tensor"),
    "dim by size": (by_sizes, BRANCHES),
    "long input": (lambda self, x: x / rms(x) * (2 if len(x) > 100 else 1), BRANCHES),
    "compared size": (lambda self, x: x / rms(x) * (1 + (len(x) > 100)), BRANCHES),
    "divided size": (lambda self, x: x / rms(x) * (1 + x.size(0) // 100), BRANCHES),
    "rounded size": (lambda self, x: x / rms(x) * (1 + int(x.size(0) / 100)), BRANCHES),
    "import": (with_an_import, "it imports sys"),
    "capped size": (lambda self, x: x / rms(x) * max(1, x.size(0) / 100), BRANCHES),
    "device": (lambda self, x: x / rms(x, 1e-3 if x.is_cuda else 1e-6), BRANCHES),
    "grad mode": (lambda self, x: x / rms(x) * (1 if torch.is_grad_enabled() else 2), BRANCHES),
    "gain by size": (lambda self, x: F.normalize(x, dim=-1) * x.size(-2), NO_FORMULA),
    "squeezed": (lambda self, x: (x / rms(x)).squeeze(0, -2), NO_FORMULA),
    "global object": (lambda self, x: x / rms(x, CONFIG["eps"]), ON_VARIABLE + "CONFIG"),
    "class's object": (lambda self, x: x / rms(x, self.shared["eps"]), ON_VARIABLE + "shared"),
    "closure": ((lambda eps: lambda self, x: x / rms(x, eps[0]))([1e-6]), ON_VARIABLE + "eps"),
    "dict": (
        lambda self, x: x / rms(x) * vars(self).get("gain", 1),
        "it reads its attributes as a dict",
    ),
    "helper's list": (lambda self, x: remembering(self, x), "its forward has side effects"),
    "list": (remembering, "its forward has side effects"),
    "attribute": (counting, "its forward has side effects"),
    "coin": (lambda self, x: x / rms(x) + 0 * random.random(), "its forward has side effects"),
}


def norm_with(forward):
    norm = type("OddNorm", (PlainRMSNorm,), {"forward": forward, "shared": CONFIG})(6)
    norm.config = {"eps": 1e-6}
    return norm


@pytest.mark.parametrize("name", IMPOSTORS)
def test_what_only_resembles_a_formula_is_left_and_changes_nothing(name):
    forward, reason = IMPOSTORS[name]
    norm = norm_with(forward)
    before = dict(vars(norm)), torch.get_rng_state().tolist(), random.getstate()
    assert patch(norm).skipped == {"": reason}
    assert (vars(norm), torch.get_rng_state().tolist(), random.getstate()) == before
    assert not SEEN
    assert TOTAL == 0


@pytest.mark.fallback
@pytest.mark.parametrize(
    ("forward", "x"),
    [
        (lambda self, x: x / rms(x) * (1 if x.is_contiguous() else 2), X.mT.contiguous().mT),
        (lambda self, x: x / rms(x.float() if self.training else x), X.bfloat16()),
        (lambda self, x: (x := x / 8 if x.dtype == torch.half else x) / rms(x), X.half() / 100),
        (lambda self, x: x / rms(x, torch.finfo(x.dtype).eps), 1e-4 * X.double()),
        (lambda self, x: x / rms(x) * (2 if x.dim() == 4 else 1), X),
    ],
    ids=["layout", "dtype in training", "prescale", "eps", "rank"],
)
def test_a_formula_that_depends_on_the_input(forward, x):
    norm, stock = with_stock(norm_with(forward))
    assert torch.equal(norm(x), stock(x))


@pytest.mark.parametrize(
    "around",
    [
        torch.inference_mode,
        partial(torch.device, "meta"),
        partial(torch.autocast, "cpu"),
        torch._subclasses.FakeTensorMode,
    ],
)
def test_a_probe_needs_no_values_and_is_seen_by_nobody(around):
    norm = norm_with(PromotingRMSNorm.forward).to("meta", torch.bfloat16)
    norm.register_forward_hook(lambda *_: SEEN.append(None))
    state = torch.get_rng_state()
    with calls() as counts, around(), warnings.catch_warnings(record=True) as caught:
        assert patch(norm).switched == ("",)
    assert (ours(counts), caught, SEEN) == ({}, [], [])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_weight_for_each_head():
    norm, stock = with_stock(PlainRMSNorm((3, 6)))
    with calls() as counts:
        assert_same(results(norm, X), results(stock, X))
    assert "rms_norm" in ours(counts)


def test_a_huge_parameter_is_not_imitated():
    with torch.device("meta"):
        assert patch(PlainRMSNorm(2**40)).skipped == {"": "its parameters are too large to probe"}


@pytest.mark.fallback
def test_dtensors_are_not_gathered():
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        spread = partial(DTensor.from_local, device_mesh=DeviceMesh("cpu", [0, 1]))
        norm = PlainRMSNorm(6)
        expected = norm(X)
        norm.weight = nn.Parameter(spread(norm.weight, placements=[Replicate()]))
        assert patch(norm).switched
        with count_calls() as counts:
            assert_close(norm(spread(X, placements=[Shard(0)])).to_local(), expected)
            assert norm(spread(X[..., :3], placements=[Shard(3)])).placements == (Shard(3),)
    finally:
        torch.distributed.destroy_process_group()
    assert counts.calls.keys() == {"rms_norm"}
    assert counts.fallbacks.total() == 1


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "change",
    [
        (sys.modules[__name__], "EPS", 0.3),
        (sys.modules[__name__], "rms", lambda x, eps: 2),
        (rms, "__code__", (lambda x, eps: 2).__code__),
    ],
    ids=["constant", "helper", "reloaded"],
)
def test_a_change_outside_the_class_takes_effect(change, is_compiled, monkeypatch):
    torch.compiler.reset()
    model, stock = fused_with_stock(lambda _: norm_with(lambda self, x: x / rms(x, EPS)))
    run = torch.compile(model, backend="eager") if is_compiled else model
    assert runs_fused(run)
    monkeypatch.setattr(*change)
    assert_close(run(X), stock(X))


def test_one_probe_serves_all_modules_that_differ_only_in_what_is_not_read():
    norms = [PlainRMSNorm(6, eps) for eps in (1e-2, 1e-2, 1e-3)]
    for index, norm in enumerate(norms):
        norm.index = index
    patch(nn.Sequential(*norms))
    first, second, third = (norm._normops_switch.replacement for norm in norms)
    assert first is second is not third
