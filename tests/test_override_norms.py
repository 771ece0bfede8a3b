"""`override` and the norms whose switch is in Python."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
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
    with scope(is_on), calls() as counts:
        y = checkpoint(lambda x: module(x).sin(), x, use_reentrant=False)
    with scope(not is_on), watcher():
        y.sum().backward()
    assert_close(x.grad, expected)
    assert bool(ours(counts)) == is_on


@pytest.mark.slow
def test_the_first_override_of_a_program_begins_inside_a_checkpoint():
    script = """
import torch, torch_normops
from torch.nn.functional import layer_norm
from torch.utils.checkpoint import checkpoint
def block(x):
    x = layer_norm(x, [4]).sin()
    with torch_normops.override():
        return layer_norm(x, [4]).sin()
x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
checkpoint(block, x, use_reentrant=False).sum().backward()
torch.testing.assert_close(x.grad, torch.autograd.grad(block(x).sum(), x)[0])
"""
    run(sys.executable, "-c", script)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.layer_norm(x, [3], x[:, :1]),
        lambda x: F.layer_norm(x, 3),
        lambda x: F.layer_norm(x, [4]),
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
            torch.jit.script(module),
            torch.jit.trace(module, x),
        ]
        with calls() as counts:
            results = [program(x) for program in programs]
    assert not ours(counts)
    assert_close(results, [module(x)] * len(programs))
