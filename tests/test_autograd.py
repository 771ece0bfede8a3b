"""Derivatives of every order and mode, and each operator's registration."""

import pytest
import torch
from support import channels_last, ops
from torch.autograd import gradcheck, gradgradcheck

from torch_normops import functional
from torch_normops._check import reference

ACTIVATIONS = ["none", "silu", "gelu", "gelu_tanh"]
EXTREMA = ["reduce_max", "reduce_min", "reduce_minmax", "amax", "amin", "aminmax", "_max", "_min"]


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def differentiable_calls():
    """An operator's name, and a function that makes its arguments."""
    for name in ("softmax", "log_softmax"):
        yield name, lambda: (leaf(2, 3, 4), [1])
        yield name, lambda: (leaf(2, 3, 4).transpose(0, 2), [1, 2])
        yield name, lambda: (leaf(), [-1])
    yield "l2_normalize", lambda: (leaf(2, 3, 4),)
    yield "l2_normalize", lambda: (leaf(2, 3, 4), [0, 2], 1e-12)
    yield "l2_normalize", lambda: (leaf(8, 3), [1], 1.5)
    for name in EXTREMA:
        yield name, lambda: (leaf(2, 3, 4), [2, 0])
        yield name, lambda: (leaf(3, 4).t(), None, True)
        yield name, lambda: (leaf(), [0])
    for activation in ACTIVATIONS:
        yield "group_norm", lambda a=activation: (leaf(2, 4, 3), 2, leaf(4), leaf(4), 1e-2, a)
    yield "group_norm", lambda: (channels_last(leaf(2, 4, 3, 2)), 2, None, leaf(4))
    yield "group_norm", lambda: (leaf(2, 6).detach(), 2, leaf(6))


def other_calls():
    x, statistic = (2, 4, 3), (2, 2)
    for name in ("_softmax_backward", "_log_softmax_backward"):
        yield name, lambda: (leaf(*x), leaf(*x), [1], torch.float64)
    yield "_l2_normalize_backward", lambda: (leaf(*x), leaf(*x), [1], 0.0)
    yield (
        "_group_norm_backward",
        lambda: (
            *(leaf(*x), leaf(*statistic), None, leaf(*statistic), leaf(*statistic).exp().detach()),
            *(leaf(*x), 2, leaf(4), leaf(4), 1e-5, "silu", [True, True, True]),
        ),
    )
    yield "softmax", lambda: (leaf(3, 8, dtype=torch.bfloat16)[:, ::2], [1], torch.float32)
    yield "group_norm", lambda: (leaf(*x, dtype=torch.float16), 2, leaf(4, dtype=torch.float32))
    yield "group_norm_", lambda: (torch.randn(x), 2, torch.randn(4), None, 1e-5, "gelu")
    yield "stateless_truncated_normal", lambda: ([3, 5], torch.tensor([1]), torch.tensor([2, 3]))


DIFFERENTIABLE = list(differentiable_calls())
ALL_CALLS = DIFFERENTIABLE + list(other_calls())


@pytest.mark.parametrize(("name", "make_arguments"), DIFFERENTIABLE)
def test_gradcheck(name, make_arguments, device):
    def op(*arguments):
        # gradcheck loses count when indices come between two differentiable results.
        results = getattr(ops, name)(*arguments)
        return results[::2] if name == "reduce_minmax" else results

    arguments = make_arguments()
    assert gradcheck(op, arguments, check_forward_ad=True)
    assert gradgradcheck(op, arguments, check_fwd_over_rev=True)


def assert_registered_properly(name, arguments):
    arguments = [
        a.detach().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a
        for a in arguments
    ]
    results = torch.library.opcheck(getattr(ops, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "make_arguments"), ALL_CALLS)
def test_opcheck(name, make_arguments):
    assert_registered_properly(name, make_arguments())


def test_every_operator_is_covered():
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("normops::")}
    assert registered == {f"normops::{name}" for name, _ in ALL_CALLS} | {
        "normops::_cpu_instruction_set"
    }


PAIRS = {
    "softmax": (lambda x: ops.softmax(x, [1]), lambda x: reference.softmax(x, [1])),
    "log_softmax": (
        lambda x: ops.log_softmax(x, [1, 2]),
        lambda x: reference.log_softmax(x, [1, 2]),
    ),
    "l2_normalize": (lambda x: ops.l2_normalize(x, [2]), lambda x: reference.l2_normalize(x, [2])),
    "group_norm": (
        lambda x: ops.group_norm(x, 2, activation="silu")[0],
        lambda x: reference.group_norm(x, 2, activation="silu")[0],
    ),
    "reduce_max": (lambda x: ops.reduce_max(x, [1])[0], lambda x: x.amax(1)),
    "amin": (lambda x: ops.amin(x, [0, 2]), lambda x: x.amin((0, 2))),
}
TRANSFORMS = {
    "grad": torch.func.grad,
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
    "vmap(grad)": lambda f: (
        lambda x: torch.func.vmap(torch.func.grad(f))(torch.stack([x, x.sin()]))
    ),
    "hessian": torch.func.hessian,
    "jacfwd(jacfwd)": lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
    "jacrev(jacfwd)": lambda f: torch.func.jacrev(torch.func.jacfwd(f)),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PAIRS)
def test_torch_func(name, transform):
    x = torch.randn(2, 4, 3, dtype=torch.float64)
    ours, exact = (TRANSFORMS[transform](lambda x, f=f: f(x).sin().sum())(x) for f in PAIRS[name])
    torch.testing.assert_close(ours, exact, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "l2_normalize", "group_norm"])
def test_backward_is_one_fused_kernel(name):
    x = leaf(2, 4, 3)
    y = PAIRS[name][0](x)
    grad = torch.randn_like(y)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(y, x, grad)
    operators = [e.name for e in profile.events() if e.name.startswith(("aten::", "normops::"))]
    assert operators == [f"normops::_{name}_backward"]


def network(x, weight):
    y = functional.group_norm(x, 2, weight, activation="gelu")
    y = functional.softmax(y, (1, 2)) + functional.log_softmax(y, -1) + functional.normalize(y)
    return functional.max(y, 1).values.sum() + functional.amin(y) + functional.min(y)


def test_compiles_without_a_graph_break_or_a_recompile():
    compiled = torch.compile(network, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for samples in (3, 7):
            inputs = leaf(samples, 4, 5), leaf(4)
            ours, eager = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, network))
            torch.testing.assert_close(ours, eager)


def test_compiled_autograd():
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for samples in (3, 7):
        inputs = leaf(samples, 4, 5), leaf(4)
        expected, loss = torch.autograd.grad(network(*inputs), inputs), network(*inputs)
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()
        torch.testing.assert_close(tuple(x.grad for x in inputs), expected)
