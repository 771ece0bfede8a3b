"""`patch` and `unpatch` on models of torch.nn alone."""

import copy
import dataclasses
import functools
import inspect
import io
import pickle
import re
from pathlib import Path

import pytest
import torch
import torchscript
from switching import calls, is_patched, ours, randomized, small_network
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import torch_normops
from torch_normops import patch, unpatch

X = torch.linspace(-3, 3, 2 * 3 * 5 * 4).sin().view(2, 3, 5, 4)


def pair(activation=None):
    return randomized(nn.Sequential(nn.GroupNorm(3, 3), activation or nn.SiLU()))


def with_stock(model):
    stock = copy.deepcopy(model)
    patch(model)
    return model, stock


def classes(model):
    return [type(module) for module in model.modules()]


def runs_fused(model):
    with calls() as counts:
        model(X)
    return "normops::group_norm" in counts and not {"aten::silu", "aten::gelu"} & set(counts)


def test_outputs_and_gradients_are_those_of_stock(device):
    model, stock = with_stock(small_network().double())
    x = X.to(device, torch.float64)
    with calls() as counts:
        model(x).square().sum().backward()
    stock(x).square().sum().backward()
    assert_close(model(x), stock(x))
    assert_close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])
    assert ours(counts).keys() == {
        *("group_norm", "_group_norm_backward", "log_softmax", "_log_softmax_backward")
    }
    assert not {"aten::native_group_norm", "aten::silu", "aten::gelu"} & set(counts)


def test_report_says_what_happened_and_why():
    class Doubled(nn.Softmax):
        def forward(self, input):
            return 2 * super().forward(input)

    model = small_network().extend([nn.Softmax(1), Doubled(1), torch_normops.nn.Softmax(1)])
    model.append(nn.Softmax(2))
    assert str(patch(model)) == (
        "6 switched (2 fused), 2 skipped\n"
        "    1 Doubled     skipped: it has an unknown forward, that of Doubled (7)\n"
        "    1 Softmax     skipped: it is a torch_normops.nn module already (8)\n"
        "    2 Softmax     switched (6, ...)\n"
        "    1 GroupNorm   fused with silu (1)\n"
        "    1 GroupNorm   fused with gelu (3.1)\n"
        "    1 GroupNorm   switched, not fused: no known activation follows it (4)\n"
        "    1 LogSoftmax  switched (5)"
    )
    assert type(model[7]) is Doubled


def test_report_fits_a_screen_and_keeps_what_was_left_and_its_advice():
    norms = [type(f"Norm{i}", (nn.LayerNorm,), {})(3) for i in range(30) for _ in range(2)]
    report = patch(nn.Sequential(*norms, nn.BatchNorm1d(3)))
    lines = str(dataclasses.replace(report, advice=("Try this.",))).splitlines()
    assert len(lines) == 23
    assert lines[1] == "    1 BatchNorm1d  skipped: there is no kernel for it (60)"
    assert lines[-2:] == ["   22 more, in the report's fields", "Try this."]


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.SiLU(inplace=True), "silu"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.ReLU(), "relu"),
        (nn.LeakyReLU(0.3, inplace=True), "leaky_relu"),
        (nn.Mish(), None),
        (type("Shifted", (nn.SiLU,), {"forward": lambda self, x: x + 1})(), None),
    ],
)
def test_activations(activation, name):
    model = pair(activation).double()
    expected = model(X.double())
    assert patch(model).fused.get("0") == name
    assert_close(model(X.double()), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("layer", [nn.GroupNorm(1, 3, affine=False), nn.Softmax(-2)], ids=str)
def test_a_layer_can_be_the_whole_model(layer):
    expected = layer(X)
    assert patch(layer).switched == ("",)
    with calls() as counts:
        assert_close(layer(input=X), expected)
    assert len(ours(counts)) == 1


def test_every_part_still_computes_what_it_did():
    model, stock = with_stock(pair())
    assert_close(model[0](X), stock[0](X))
    assert_close(model[1](X), stock[1](X))
    assert_close(model[:1](X), stock[:1](X))
    for either in (model, stock):
        either.insert(1, nn.Tanh())
    assert_close(model(X), stock(X))


def test_modules_may_be_shared():
    norm, silu = pair()
    model, stock = with_stock(nn.Sequential(silu, norm, silu, norm, nn.Tanh(), silu))
    with calls() as counts:
        assert_close(model(X), stock(X))
    assert counts["aten::silu"] == 2 + 3


@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("position", [0, 1], ids=["norm", "activation"])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks_see_what_they_did(kind, position, is_late):
    model = pair().double()
    stock, seen = copy.deepcopy(model), []
    if is_late:
        patch(model)
    for either in (model, stock):
        register = getattr(either[position], f"register_{kind}_hook")
        register(lambda module, *tensors: seen.append(tensors))
    report = patch(model)
    assert not report.fused
    assert report.unfused == {"0": ["it has hooks", "its activation has hooks"][position]}
    for either in (model, stock):
        either(X.double().requires_grad_()).mul(X).sum().backward()
    assert len(seen) == 2
    assert_close(*seen)


def test_global_hooks_see_every_module():
    model, seen = pair(), []
    patch(model)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        assert patch(model).unfused == {"0": "there are global module hooks"}
        model(X)
    assert seen == [*model, model]
    assert runs_fused(model)


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("0", "skipped: it has a forward bound on the instance"),
        ("1", "not fused: its activation has hooks"),
        ("", "not fused: its parent has a forward bound on the instance"),
    ],
)
def test_a_forward_bound_on_the_instance_is_respected(name, outcome):
    model = pair()
    module = model.get_submodule(name)
    bound = module.forward
    module.forward = lambda x: bound(x) + 1
    expected = model(X)
    assert outcome in str(patch(model))
    assert_close(model(X), expected)


def test_a_forward_bound_while_patched_is_stock_again_after_unpatch():
    model, stock = with_stock(pair())
    for module in model.modules():
        module.forward = module.forward
    unpatch(model)
    with calls() as counts:
        assert torch.equal(model(X), stock(X))
    assert not ours(counts)


def test_a_forward_replaced_on_pytorchs_class_is_respected(monkeypatch):
    patched, _ = with_stock(pair())
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda self, input: input)
    assert torch.equal(patched(X), nn.SiLU()(X))
    assert list(patch(pair()).skipped) == ["0"]


@pytest.mark.parametrize("activation", [nn.SiLU, nn.GELU])
def test_a_forward_replaced_on_the_activations_class_is_respected(activation, monkeypatch):
    model, stock = with_stock(pair(activation()))
    monkeypatch.setattr(activation, "forward", functools.wraps(activation.forward)(lambda _, x: -x))
    assert_close(model(X), stock(X))
    assert not patch(model).fused


@pytest.mark.parametrize("method", ["forward", "_call_impl"])
def test_a_subclass_put_on_top_of_a_switched_norm_is_respected(method):
    model, stock = with_stock(pair())
    for norm in (model[0], stock[0]):
        inner = getattr(type(norm), method)
        members = {method: lambda self, input, inner=inner: 2 * inner(self, input)}
        norm.__class__ = type("Doubled", (type(norm),), members)
    assert_close(model(X), stock(X))
    assert_close(copy.deepcopy(model)(X), stock(X))
    assert not patch(model).fused
    unpatch(model)
    assert_close(model(X), stock(X))


def test_a_sequential_with_its_own_forward_is_not_fused():
    class Parallel(nn.Sequential):
        def forward(self, input):
            return sum(branch(input) for branch in self)

    model, stock = with_stock(Parallel(*pair()))
    assert patch(model).unfused == {"0": "its parent has an unknown forward, that of Parallel"}
    assert_close(model(X), stock(X))


class OneGroup(nn.GroupNorm):
    def __init__(self, channels):
        super().__init__(1, channels)


def test_a_subclass_that_inherits_forward_is_switched_and_stays_itself():
    model, stock = with_stock(nn.Sequential(OneGroup(3), nn.SiLU()))
    assert runs_fused(model)
    assert isinstance(pickle.loads(pickle.dumps(model))[0], OneGroup)
    assert repr(model) == repr(stock)
    assert inspect.signature(model[0].forward) == inspect.signature(stock[0].forward)


@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("undo_first", [False, True], ids=["still patched", "unpatched"])
def test_parametrizations_come_and_go(is_late, undo_first):
    model = pair()
    stock = copy.deepcopy(model)
    if is_late:
        patch(model)
    for either in (model, stock):
        parametrize.register_parametrization(either[0], "weight", nn.Softplus())
    patch(model)
    assert runs_fused(model)
    if undo_first:
        unpatch(model)
    assert_close(model(X), stock(X))
    parametrize.remove_parametrizations(model[0], "weight")
    assert runs_fused(model) != undo_first
    unpatch(model)
    assert classes(model) == classes(pair())
    assert not is_patched(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_before_and_after():
    model, stock = with_stock(pair())
    assert_close(torchscript.trace(model, X)(X), stock(X))
    with pytest.raises(RuntimeError, match=r"Call torch_normops\.unpatch first"):
        torchscript.script(model)
    assert patch(torchscript.script(pair())).skipped == {"0": "it is compiled with TorchScript"}


def test_an_optimizer_goes_on():
    model = small_network().double()
    stock = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, stock)]
    for step in range(4):
        if step == 2:
            patch(model)
        for either, optimizer in zip((model, stock), optimizers, strict=True):
            optimizer.zero_grad()
            either(X.double())[:, 0].mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), stock.state_dict())


def test_state_dicts_load_both_ways():
    model, stock = small_network(), small_network()
    patch(model)
    for source, target in [(stock, model), (model, small_network())]:
        target.load_state_dict(source.state_dict())
        assert_close(target(X), stock(X))


def test_patching_twice_and_unpatching_leave_no_trace():
    model = small_network().append(torch_normops.nn.Softmax(1))
    before = classes(model), [dict(vars(module)) for module in model.modules()]
    first, attributes = patch(model), [dict(vars(module)) for module in model.modules()]
    assert patch(model) == first
    assert [vars(module) for module in model.modules()] == attributes
    for _ in range(2):
        unpatch(model)
        assert (classes(model), [vars(module) for module in model.modules()]) == before


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_is_patched_and_independent(duplicate):
    model, stock = with_stock(pair())
    twin = duplicate(model)
    nn.init.zeros_(model[0].weight)
    unpatch(model)
    assert runs_fused(twin)
    assert_close(twin(X), stock(X))
    unpatch(twin)
    assert not is_patched(twin)


def test_a_pickle_in_the_first_format_loads():
    """Made by `pickle.dumps(model, 2)`, from the model below after `patch`."""
    stock = nn.Sequential(nn.GroupNorm(3, 3, affine=False), nn.SiLU(), nn.Softmax(1))
    model = pickle.loads((Path(__file__).parent / "data/patched_model_v1.pickle").read_bytes())
    assert runs_fused(model)
    assert_close(model(X), stock(X))
    unpatch(model)
    assert classes(model) == classes(stock)
    assert not is_patched(model)


def test_a_pickle_in_a_later_format_is_refused():
    unpickle, (_, *arguments), *_ = with_stock(pair())[0].__reduce_ex__(2)
    with pytest.raises(RuntimeError, match="pickled in format 2"):
        unpickle(2, *arguments)


def test_fusion_is_traced():
    model, stock = with_stock(small_network())
    program = torch.export.export(model, (X,), strict=True)
    assert_close(program.module()(X), stock(X))
    assert re.findall(r"normops.group_norm.*'(silu|gelu)'", str(program.graph_module.code)) == [
        "silu",
        "gelu",
    ]


def test_each_class_has_its_own_allowance_of_recompilations():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for module in (pair(), nn.Softmax(1)):
            expected = module(X)
            patch(module)
            assert_close(torch.compile(module, backend="eager", fullgraph=True)(X), expected)


@pytest.mark.parametrize("function", [patch, unpatch])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, .* but got list"):
        function([pair()])
