"""The drop-ins beside the functions that they replace, and what they do without a kernel."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from support import channels_last

import torch_normops
from torch_normops import functional, nn
from torch_normops._check import reference

CALLS = [
    ("group_norm", (2,), {}),
    ("group_norm", (4, torch.rand(4), torch.rand(4)), {"eps": 0.1}),
    *[(name, (dim,), {}) for name in ("softmax", "log_softmax") for dim in (0, -1, -3)],
    ("softmax", (), {"dim": 1, "dtype": torch.float64}),
    ("normalize", (), {}),
    ("normalize", (2, (0, -1), 5.0), {}),
    ("normalize", (), {"dim": ()}),
    *[(name, (), {}) for name in ("max", "min", "argmax", "argmin", "amax", "amin", "aminmax")],
    *[(name, (1, True), {}) for name in ("max", "min", "argmax", "argmin", "amax", "amin")],
    ("max", (), {"dim": -1}),
    ("min", (), {"dim": torch.tensor(1)}),
    ("argmax", (), {"keepdim": True}),
    ("amin", ((0, 2),), {}),
    ("aminmax", (), {"dim": 2, "keepdim": True}),
]


def stock(name):
    return getattr(F, name, None) or getattr(torch, name)


@pytest.mark.parametrize(
    "layout",
    [torch.clone, channels_last, lambda x: x.transpose(2, 3), lambda x: channels_last(x)[:, :, 1:]],
)
@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_matches_pytorch(name, args, kwargs, layout):
    x = layout(torch.randn(3, 4, 5, 6))
    ours, expected = (f(x, *args, **kwargs) for f in (getattr(functional, name), stock(name)))
    assert type(ours) is type(expected)
    keeps_shape = name in ("group_norm", "softmax", "log_softmax", "normalize")
    torch.testing.assert_close(ours, expected, check_stride=keeps_shape)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dims", [(2, 0), (-1, -2), (0, 1, 3), [1]], ids=str)
def test_softmax_over_any_dims(name, dims):
    x = torch.randn(3, 4, 5, 6)
    y = getattr(functional, name)(x, dims)
    torch.testing.assert_close(y, getattr(reference, name)(x, dims).float(), check_stride=True)


def test_softmax_without_dim_warns_and_chooses_as_pytorch_does():
    x = torch.randn(3, 4, 5)
    with pytest.warns(UserWarning, match="Implicit dimension") as caught:
        assert torch.equal(functional.softmax(x), functional.softmax(x, 0))
    assert caught[0].filename == __file__


def test_softmax_refuses_bad_dims():
    with pytest.raises(IndexError, match=r"dim must be in \[-2, 1\]"):
        functional.softmax(torch.ones(2, 2), 2)
    with pytest.raises(RuntimeError, match="each dim once"):
        functional.softmax(torch.ones(2, 2), (1, -1))


def test_infinite_gradient_reaches_only_the_maximum():
    x = torch.tensor([0.0, -1, -2], requires_grad=True)
    functional.max(x).sqrt().backward()
    assert x.grad.tolist() == [torch.inf, 0, 0]


def test_minmax_and_tuple_dims():
    x = torch.randn(3, 4, 5)
    both = functional.minmax(x, (0, 2))
    rows = x.transpose(0, 1).flatten(1)
    assert both._fields == ("min", "argmin", "max", "argmax")
    torch.testing.assert_close(tuple(both), (*rows.min(1), *rows.max(1)))
    torch.testing.assert_close(functional.max(x, (2, 0)), rows.max(1))


INTEGERS = torch.tensor([[1, 7], [7, 2]])
FLOATS = INTEGERS.float()
FALLBACKS = {
    "dtype torch.int64": (lambda m: m.max(INTEGERS, 1), torch),
    "dtype torch.uint8": (lambda m: m.amin(INTEGERS.byte()), torch),
    "dtype torch.int32": (lambda m: m.aminmax(INTEGERS.int(), dim=0), torch),
    "dtype torch.complex64": (lambda m: m.normalize(FLOATS.cfloat()), F),
    "p=1": (lambda m: m.normalize(FLOATS, p=1), F),
    "out=": (lambda m: m.argmax(FLOATS, 0, out=torch.empty(2, dtype=torch.long)), torch),
    "two tensors": (lambda m: m.min(FLOATS, FLOATS.t() - 1), torch),
    "other=": (lambda m: m.max(FLOATS, other=FLOATS.t() + 1), torch),
    "sparse or nested": (
        lambda m: m.softmax(torch.nested.nested_tensor([FLOATS], layout=torch.jagged), -1).values(),
        F,
    ),
}


@pytest.mark.fallback
@pytest.mark.parametrize("reason", FALLBACKS)
def test_falls_back_unless_strict(reason):
    call, stock_module = FALLBACKS[reason]
    torch.testing.assert_close(call(functional), call(stock_module), rtol=0, atol=0)
    with (
        torch_normops.strict(),
        pytest.raises(NotImplementedError, match=f"no kernel for {reason}"),
    ):
        call(functional)


@pytest.mark.fallback
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("name", ["max", "argmin", "amax", "aminmax", "minmax"])
def test_fallback_takes_tuple_dims_too(name, keepdim):
    x, function = torch.randint(9, (3, 4, 5)), getattr(functional, name)
    results = [function(t, dim=(2, 0), keepdim=keepdim) for t in (x, x.float())]
    assert type(results[0]) is type(results[1])
    torch.testing.assert_close(*results, check_dtype=False)


@pytest.mark.fallback
def test_strict_nests_and_belongs_to_its_thread():
    results = []
    with torch_normops.strict():
        with torch_normops.strict():
            pass
        thread = threading.Thread(target=lambda: results.append(functional.amax(INTEGERS)))
        thread.start()
        thread.join()
        with pytest.raises(NotImplementedError):
            functional.amax(INTEGERS)
    assert [*results, functional.amax(INTEGERS)] == [7, 7]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("GroupNorm", (2, 4)),
        ("GroupNorm", (2, 4, 0.1, False)),
        ("Softmax", (1,)),
        ("LogSoftmax", (-1,)),
    ],
)
def test_modules_match_torch_nn(name, args):
    ours, expected = getattr(nn, name)(*args), getattr(torch.nn, name)(*args)
    for parameter in expected.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(expected.state_dict())
    x = torch.randn(3, 4, 5)
    assert repr(ours) == repr(expected)
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.testing.assert_close(module(x), expected(x))


def test_modules_of_our_own():
    x, fused = torch.randn(3, 4, 5), nn.GroupNorm(2, 4, activation="silu")
    torch.testing.assert_close(fused(x), F.silu(F.group_norm(x, 2)))
    assert "activation='silu'" in repr(fused)
    torch.testing.assert_close(nn.L2Normalize()(x), F.normalize(x))
    with pytest.raises(RuntimeError, match="but got 'relu'"):
        nn.GroupNorm(2, 4, activation="relu")
