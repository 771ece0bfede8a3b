"""`override`, and with it the table of spellings that the compile backend shares."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from switching import calls, ours, small_network
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_normops import override

SPELLINGS = {
    "F.group_norm(x, 2, x[0, :, 0], eps=0.1)": "group_norm",
    "torch.group_norm(x, 2, None, x[0, :, 0], 0.1, False)": "group_norm",
    "torch.nn.GroupNorm(2, 4)(x)": "group_norm",
    "F.normalize(x)": "l2_normalize",
    "F.normalize(x, 2, (0, 2), eps=5.0)": "l2_normalize",
    "F.softmax(x, 1, dtype=torch.float64)": "softmax",
    "torch.softmax(x, 1, torch.float64)": "softmax",
    "torch.softmax(input=x, axis=1)": "softmax",
    "torch.special.softmax(x, 0)": "softmax",
    "x.softmax(-1)": "softmax",
    "x.transpose(0, 2).softmax(dim=1)": "softmax",
    "F.log_softmax(x, dim=-2)": "log_softmax",
    "torch.log_softmax(x, 1)": "log_softmax",
    "torch.special.log_softmax(x, 1, dtype=torch.float64)": "log_softmax",
    "x.log_softmax(0, torch.float64)": "log_softmax",
    "x.max()": "_max",
    "torch.min(input=x)": "_min",
    "x.max(1, True)": "reduce_max",
    "torch.max(x, dim=-1)": "reduce_max",
    "x.min(dim=0)": "reduce_min",
    "x.argmax(1)": "_argmax",
    "torch.argmax(x)": "_argmax",
    "x.argmin(keepdim=True)": "_argmin",
    "torch.argmin(x, 2)": "_argmin",
    "x.amax((0, 2))": "amax",
    "torch.amax(x)": "amax",
    "x.amin(1, True)": "amin",
    "torch.amin(x, dim=[1])": "amin",
    "x.aminmax(dim=1)": "aminmax",
    "torch.aminmax(x)": "aminmax",
}
WITHOUT_KERNEL = [
    "x.long().max()",
    "x.max(x.flip(0))",
    "torch.min(x, other=-x)",
    "torch.argmax(x=x)",
    "F.normalize(x, p=1)",
    "torch.group_norm(x[:1, :, 0], 4, None, x[0, :, 0])",
    "torch.softmax(x, 1, out=torch.empty(0))",
    "x.as_subclass(Tagged).softmax(1)",
]


class Tagged(torch.Tensor):
    pass


def assert_same_under_override(expression):
    """Returns our operators that ran."""
    names = globals() | {"x": torch.randn(3, 4, 5), "F": F}
    expected = eval(expression, names)
    with calls() as counts, override():
        result = eval(expression, names)
    assert type(result) is type(expected)
    assert_close(result, expected, check_stride=True)
    return set(ours(counts))


@pytest.mark.parametrize("expression", SPELLINGS)
def test_each_spelling_runs_our_op(expression):
    assert assert_same_under_override(expression) == {SPELLINGS[expression]}


@pytest.mark.fallback
@pytest.mark.parametrize("expression", WITHOUT_KERNEL)
def test_the_rest_runs_as_before(expression):
    assert assert_same_under_override(expression) == set()


@pytest.mark.parametrize("expression", WITHOUT_KERNEL)
def test_the_rest_raises_under_strict(expression):
    with pytest.raises(NotImplementedError, match="has no kernel"):
        assert_same_under_override(expression)


def is_overridden():
    """PyTorch's squares overflow here, and it returns 0."""
    return F.normalize(torch.tensor([[3e30, 4e30]])).all().item()


def test_it_nests_and_ends():
    with override():
        with override():
            assert is_overridden()
        assert is_overridden()
    with pytest.raises(IndexError), override():
        torch.ones(2).argmax(5)
    assert not is_overridden()


def test_it_decorates():
    decorated = override()(is_overridden)
    assert [decorated(), is_overridden(), decorated()] == [True, False, True]


def test_other_threads_are_left_alone():
    with override(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_overridden).result()
        assert is_overridden()


@pytest.mark.fallback
@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant", "compiled and checkpointed"])
def test_gradients_also_under_activation_checkpointing(how):
    # Without a bias, both GroupNorms save tensors of the same shapes but of different meaning.
    model = small_network().double()
    model[1].bias = None
    x = torch.randn(2, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    if how.startswith("compiled"):
        model = torch.compile(model, backend="eager", fullgraph=True)
    with override():
        y = model(x) if how == "plain" else checkpoint(model, x, use_reentrant=how == "reentrant")
        y.square().sum().backward()
    assert_close(x.grad, expected)


def test_it_is_traced_from_outside_and_from_inside():
    def inside(x):
        with override():
            return x.softmax(1)

    x = torch.randn(3, 4)
    outside = override()(torch.compile(lambda x: x.softmax(1), backend="eager", fullgraph=True))
    for function in (outside, torch.compile(inside, backend="eager", fullgraph=True)):
        with calls() as counts:
            result = function(x)
        assert "softmax" in ours(counts)
        assert_close(result, x.softmax(1))
