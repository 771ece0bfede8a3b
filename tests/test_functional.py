"""The drop-ins beside the functions that they replace, and what they do without a kernel."""

import contextlib
import copy
import inspect
import pickle
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import channels_last
from torch.overrides import BaseTorchFunctionMode

import torch_normops
from torch_normops import functional, nn
from torch_normops._check import reference

CALLS = [
    ("var_mean", (1,), {}),
    ("logsumexp", ((1, 2), True), {}),
    ("logsumexp", (), {"axis": 0}),
    ("topk", (1,), {}),
    ("topk", (1,), {"dim": 1, "largest": False}),
    ("var", (), {"correction": 0}),
    ("std", (), {"dim": (0, 1), "keepdim": True}),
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
    ("max", (torch.tensor(1), True), {}),
    ("min", (), {"out": None}),
    ("amax", (2,), {"out": None}),
    *[(name, (), {"axis": 1, "keepdims": True}) for name in ("max", "argmin", "amax", "aminmax")],
]
NORM_CALLS = [
    ("layer_norm", ((5,), torch.rand(5)), {}),
    ("rms_norm", (torch.Size([4, 5]),), {}),
    ("instance_norm", (), {"weight": torch.rand(4), "eps": 0.1}),
]
LAYOUTS = {
    "contiguous": torch.clone,
    "channels-last": channels_last,
    "transposed": lambda x: x.transpose(2, 3),
    "sliced": lambda x: channels_last(x)[:, :, 1:],
    "all but a channel": lambda x: torch.cat([x, x[:, :1]], 1)[:, 1:],
    "all but a column": lambda x: x[..., 1:],
    "every other row": lambda x: channels_last(x)[:, :, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "3-D channels-last": lambda x: channels_last(x[..., 0]),
    "5-D channels-last": lambda x: channels_last(x.unflatten(3, (2, 3))),
    "one pixel": lambda x: x[:, :, :1, :1].clone(memory_format=torch.channels_last),
}


def stock(name):
    return getattr(F, name, None) or getattr(torch, name)


@pytest.fixture(params=["direct", "general"])
def path(request):
    """Any mode sends a call down the general path, which is the one that tracers see."""
    with BaseTorchFunctionMode() if request.param == "general" else contextlib.nullcontext():
        yield request.param


def strides(result, of_single_dims):
    tensors = [result] if isinstance(result, torch.Tensor) else result
    return [
        [t.stride(d) for d in range(t.dim()) if of_single_dims or t.size(d) > 1] for t in tensors
    ]


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("count", [1, 2])
def test_norms_over_the_last_dims_match_pytorch(name, count, path):
    for layout, lay_out in LAYOUTS.items():
        x = lay_out(torch.randn(3, 4, 5, 6))
        arguments = x, x.shape[-count:], torch.randn(x.shape[-count:])
        ours, expected = getattr(functional, name)(*arguments), stock(name)(*arguments)
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-4)
        assert strides(ours, False) == strides(expected, False), layout


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_matches_pytorch(name, args, kwargs, path):
    for layout, lay_out in LAYOUTS.items():
        x = lay_out(torch.randn(3, 4, 5, 6))
        ours, expected = (f(x, *args, **kwargs) for f in (getattr(functional, name), stock(name)))
        assert type(ours) is type(expected)
        # Stock GroupNorm is off by 1e-4 where a group has two values.
        torch.testing.assert_close(
            ours, expected, rtol=1e-5, atol=1e-3 if "pixel" in layout else 1e-5
        )
        exactly = path == "direct" and name in ("group_norm", "softmax", "log_softmax")
        assert strides(ours, exactly) == strides(expected, exactly), layout


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS[:28] + NORM_CALLS)
def test_plain_calls_skip_torch_ops(name, args, kwargs, monkeypatch):
    monkeypatch.setattr(torch._ops.OpOverload, "__call__", pytest.fail)
    with torch.profiler.profile() as profile:
        getattr(functional, name)(torch.nn.Parameter(torch.randn(3, 4, 5)), *args, **kwargs)
    assert sum(event.name.startswith("normops::") for event in profile.events()) == 1


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
@pytest.mark.parametrize("name", sorted({name for name, _, _ in CALLS + NORM_CALLS}))
def test_every_drop_in_compiles_to_one_graph(name, kind):
    _, args, kwargs = next(call for call in CALLS + NORM_CALLS if call[0] == name)
    x, drop_in = torch.randn(3, 4, 5).as_subclass(kind), getattr(functional, name)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: drop_in(x, *args, **kwargs), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), stock(name)(x, *args, **kwargs))


def test_takes_numpy_scalars():
    np, x = pytest.importorskip("numpy"), torch.randn(3, 4)
    ours = functional.normalize(x, dim=np.int64(0), eps=np.float32(3))
    assert torch.equal(ours, functional.normalize(x, dim=0, eps=3))


def test_direct_calls_leak_no_references():
    x, dims = torch.randn(2, 4), (0, 1)
    watched = x, dims, torch.return_types.max
    before = [sys.getrefcount(item) for item in watched]
    results = [weakref.ref(result) for result in (*functional.max(x, dims), *functional.minmax(x))]
    assert [result() for result in results] == [None] * 6
    assert [sys.getrefcount(item) for item in watched] == before


def test_other_threads_run_during_a_kernel():
    x, ticks, done = torch.randn(2**22), [], threading.Event()

    def tick():
        while not done.wait(1e-4):
            ticks.append(None)

    def ticks_during_a_call():
        before = len(ticks)
        output = functional.softmax(x, 0)  # freeing it would let go of the GIL too
        return len(ticks) - before, output

    # With so long an interval, the other thread runs only when this one lets go of the GIL.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        ticked = any(ticks_during_a_call()[0] for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        done.set()
        thread.join()
    assert ticked


X, EMPTY = torch.ones(2, 4, 3), torch.ones(2, 0, 3)
MISTAKES = [
    *[(name, (EMPTY, *dim), {}) for name in ("max", "argmax", "amin") for dim in ((), (1,))],
    *[(name, (X, dim), {}) for name in ("min", "argmin", "amax") for dim in (True, 1.0, 3)],
    *[(name, (X, 1, 1), {}) for name in ("max", "argmax", "amax")],
    *[(name, (X, 1), {"axis": 1}) for name in ("max", "argmax", "amax")],
    *[(name, (X,), {"dims": 1}) for name in ("max", "argmax", "aminmax")],
    ("aminmax", (EMPTY,), {}),
    ("aminmax", (X, 1), {}),
    ("amax", (X, (1, -2)), {}),
    ("amax", (X, (1.0,)), {}),
    ("max", (X, X, True), {}),
    ("max", (X, 1, True, True), {}),
    ("max", (X,), {"keepdim": False}),
    *[("softmax", (X, dim), {}) for dim in (True, 1.0, 3, -4)],
    *[("normalize", (X,), {"dim": dim}) for dim in (True, 1.0, 3, (1, 1))],
    ("normalize", (X,), {"eps": None}),
    *[("group_norm", (X, groups), {}) for groups in (2.0, True, 0, -1, 3)],
    ("group_norm", (X[:1, :, 0], 4), {}),
    ("group_norm", (X[0, 0], 1), {}),
    ("group_norm", (X, 2, X), {}),
    ("group_norm", (X, 2), {"eps": "0"}),
    *[
        (name, (X, shape), {})
        for name in ("layer_norm", "rms_norm")
        for shape in (3, (), (4,), (3.0,), (None,), (torch.tensor(4),), (1, 2, 4, 3))
    ],
    *[(name, (X, (3,), X[0]), {}) for name in ("layer_norm", "rms_norm")],
    ("layer_norm", (X, (3,)), {"eps": None}),
    ("layer_norm", (X, (3,), X[0, 0].double()), {}),
    ("instance_norm", (X[..., :1],), {}),
    ("instance_norm", (X, X[0, :, 0]), {}),
    ("instance_norm", (X,), {"use_input_stats": False}),
    ("instance_norm", (X,), {"momentum": None}),
    ("instance_norm", (X,), {"use_input_stats": 1}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), MISTAKES)
def test_raises_what_pytorch_raises(name, args, kwargs, path):
    with pytest.raises(Exception) as expected:  # noqa: PT011
        stock(name)(*args, **kwargs)
    with pytest.raises(expected.type, match=name) as ours:
        getattr(functional, name)(*args, **kwargs)
    assert ours.type is expected.type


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


@pytest.mark.parametrize("dim", [None, "channels"])
def test_max_takes_no_dim_names(dim):
    """A torch that has named tensors reads these as names, and raises RuntimeError."""
    with pytest.raises(TypeError, match="max: dim must be an int"):
        functional.max(X, dim)


def test_deliberate_differences():
    """Those in docs/python.md that no test of an operator covers."""
    x = torch.randn(2, 4, 3, dtype=torch.float64)
    assert torch.equal(functional.group_norm(x, 2, torch.ones(4)), functional.group_norm(x, 2))
    assert functional.normalize(torch.zeros(1, 2), eps=0).tolist() == [[0, 0]]
    with pytest.raises(RuntimeError, match="eps must be a number"):
        functional.normalize(x, eps=torch.nan)
    with pytest.raises(TypeError):
        functional.amax(a=x)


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
    "two tensors,": (lambda m: m.max(FLOATS, other=FLOATS.t() + 1), torch),
    "a tensor as eps": (lambda m: m.normalize(FLOATS, eps=torch.tensor([[9.0], [1.0]])), F),
    "the tensor subclass MaskedTensor": (
        lambda m: m.amax(torch.masked.masked_tensor(FLOATS, FLOATS < 7), 1).get_data(),
        torch,
    ),
    "sparse or nested": (
        lambda m: m.softmax(torch.nested.nested_tensor([FLOATS], layout=torch.jagged), -1).values(),
        F,
    ),
}


@pytest.mark.fallback
@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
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
def test_softmax_fallback_takes_tuple_dims_too():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    seen, x = [], torch.randn(3, 4, 5)
    y = functional.softmax(x.as_subclass(Watched), (2, 0)).as_subclass(torch.Tensor)
    assert F.softmax in seen
    torch.testing.assert_close(y, functional.softmax(x, (2, 0)), check_stride=True)


def test_subclass_without_rules_of_its_own_gets_the_kernel():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(3, 4).as_subclass(Tagged)
    assert type(functional.softmax(x, 1)) is type(functional.max(x, 1).values) is Tagged


@pytest.mark.parametrize(
    "name",
    [
        "group_norm",
        "layer_norm",
        "rms_norm",
        "instance_norm",
        "softmax",
        "log_softmax",
        "normalize",
    ],
)
def test_signature_starts_as_pytorchs_does(name):
    ours, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (getattr(functional, name), stock(name))
    )
    assert ours[: len(expected)] == expected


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
        ("LayerNorm", (5,)),
        ("LayerNorm", ([4, 5], 0.1, True, False)),
        ("RMSNorm", (5,)),
        ("RMSNorm", (5, 0.1, False)),
        ("InstanceNorm1d", (4, 0.1, 0.2, True, True)),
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


@pytest.mark.skipif(
    "bias" not in inspect.signature(torch.nn.GroupNorm).parameters, reason="not in this torch"
)
def test_group_norm_module_without_bias():
    ours, expected = nn.GroupNorm(2, 4, bias=False), torch.nn.GroupNorm(2, 4, bias=False)
    assert list(ours.state_dict()) == ["weight"]
    torch.testing.assert_close(ours(X.cumsum(2)), expected(X.cumsum(2)))


def test_modules_of_our_own():
    x, fused = torch.randn(3, 4, 5), nn.GroupNorm(2, 4, activation="silu")
    torch.testing.assert_close(fused(x), F.silu(F.group_norm(x, 2)))
    assert "activation='silu'" in repr(fused)
    torch.testing.assert_close(nn.L2Normalize()(x), F.normalize(x))
    with pytest.raises(RuntimeError, match="but got 'tanh'"):
        nn.GroupNorm(2, 4, activation="tanh")


@pytest.mark.parametrize("name", ["softmax", "group_norm"])
def test_a_drop_in_refuses_freed_storage_before_copying_it(name):
    x = torch.randn(8, 8).t()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="Was it freed"):
        getattr(functional, name)(x, 1)
