"""`override` and the norms whose switch is in Python."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
import torchscript
from processes import run
from support import views_like
from switching import calls, ours
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_normops import override

MODULES = {
    "layer_norm": lambda: nn.LayerNorm(6),
    "rms_norm": lambda: nn.RMSNorm([5, 6]),
    "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "apply_instance_norm": lambda: nn.InstanceNorm2d(4, track_running_stats=True).eval(),
}
EACH_MODULE = pytest.mark.parametrize("kernel", MODULES)


@EACH_MODULE
def test_values_strides_and_buffers_are_pytorchs(kernel):
    module, stock = MODULES[kernel](), MODULES[kernel]()
    for x in list(views_like(torch.randn(3, 4, 5, 6)))[:-1]:
        with calls() as counts, override():
            y = module(x)
        assert ours(counts) == {kernel: 1}
        assert_close(y, stock(x), check_stride=True)
        assert_close(module.state_dict(), stock.state_dict())


def scope(is_on):
    return override() if is_on else contextlib.nullcontext()


@EACH_MODULE
@pytest.mark.parametrize("is_on", [True, False], ids=["forward", "backward"])
@pytest.mark.parametrize(
    "watcher", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)]
)
def test_a_checkpoint_with_one_pass_overridden(kernel, is_on, watcher):
    module, x = MODULES[kernel]().double(), torch.randn(3, 4, 5, 6).double().requires_grad_()
    (expected,) = torch.autograd.grad(module(x).sin().sum(), x)
    with scope(is_on):
        y = checkpoint(lambda x: module(x).sin(), x, use_reentrant=False)
    with scope(not is_on), watcher():
        y.sum().backward()
    assert_close(x.grad, expected)


def test_a_checkpoint_whose_passes_differ_in_calls_that_save_nothing():
    cache, x = [], torch.randn(3, 4).double().requires_grad_()

    def block(x):
        with torch.no_grad():
            cache[:] = cache or [F.layer_norm(x, [4])]
        return F.rms_norm(F.layer_norm(x, [4]).sin() + cache[0], [4]).sin()

    with override():
        checkpoint(block, x, use_reentrant=False).sum().backward()
    assert_close(x.grad, torch.autograd.grad(block(x).sum(), x)[0])


@pytest.mark.slow
def test_compiling_is_the_same_after_the_first_override_of_a_program():
    script = """
import torch, torch_normops
from torch import nn
def graph_counts():
    counts, x = [], torch.randn(3, 4)
    for function, arguments in [(nn.RMSNorm(4), [x]), (nn.functional.rms_norm, [x, [4]])]:
        torch.compiler.reset()
        graphs = []
        torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(*arguments)
        counts.append(len(graphs))
    return counts
assert graph_counts() == [1, 1]
with torch_normops.override():
    pass
assert graph_counts() == [1, 1]
"""
    run(sys.executable, "-c", script)


def test_an_instance_norm_may_change_before_its_backward_pass():
    def gradient():
        module = nn.InstanceNorm1d(3, affine=True, track_running_stats=True).eval()
        y = module(x)
        module.train()(5 * x.detach())
        nn.init.zeros_(module.weight)
        return torch.autograd.grad(y.sin().sum(), x)

    x = torch.randn(2, 3, 5, requires_grad=True)
    assert_close(override()(gradient)(), gradient())


def test_a_constant_channel_without_eps_is_left_to_pytorch():
    with override():
        assert not F.instance_norm(torch.ones(1, 1, 3), eps=0.0).any()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.layer_norm(x, [3], x[:, :1]),
        lambda x: F.layer_norm(x, 3),
        lambda x: F.layer_norm(x, [4]),
        lambda x: F.layer_norm(x, [torch.tensor(4)]),
        lambda x: F.instance_norm(x, use_input_stats=1),
        lambda x: F.layer_norm(x, [3], x[0, 0].double()),
        lambda x: F.rms_norm(x, [3], x[:1, :1]),
        lambda x: F.instance_norm(x, weight=x[:, :, 0]),
        lambda x: F.instance_norm(x[..., :1]),
    ],
)
def test_what_pytorch_refuses_is_still_refused(call):
    x = torch.randn(2, 4, 3)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        call(x)
    with override(), pytest.raises(expected.type):
        call(x)


def test_it_is_right_where_pytorch_is_not():
    with override():
        assert_close(F.rms_norm(torch.tensor([3e19, -3e19]), [2]), torch.tensor([1.0, -1.0]))


@EACH_MODULE
def test_tracers_get_pytorchs_operators(kernel):
    module, x = MODULES[kernel]().eval(), torch.randn(3, 4, 5, 6)
    torch.compiler.reset()
    with override():
        programs = [
            torch.compile(module, backend="aot_eager", fullgraph=True),
            torch.export.export(module, (x,)).module(),
            torchscript.script(module),
            torchscript.trace(module, x),
        ]
        with calls() as counts:
            results = [program(x) for program in programs]
    assert not ours(counts)
    assert_close(results, [module(x)] * len(programs))
