"""`override`: which calls run our kernels, and that nothing else changes."""

import inspect
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torchscript
from processes import run
from support import LAYOUTS, permutations_of, views_like, wave
from switching import calls, is_overridden, ours
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch_normops import override, strict

SPELLINGS = {
    "F.group_norm(x, 2, x[0, :, 0], eps=0.1)": "group_norm",
    "torch.group_norm(x, 2, None, x[0, :, 0], 0.1, False)": "group_norm",
    "torch.group_norm(x[:1, :, 0].double(), 4, None, x[0, :, 0].double())": "group_norm",
    "torch.nn.GroupNorm(2, 4)(x)": "group_norm",
    "F.normalize(x)": "l2_normalize",
    "F.normalize(x, 2, (0, 2), eps=5.0)": "l2_normalize",
    "normalize(x.transpose(0, 2)[::2])": "l2_normalize",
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
    "torch.argmax(x=x)": "_argmax",
    "x.argmin(keepdim=True)": "_argmin",
    "torch.argmin(x, 2)": "_argmin",
    "x.amax((0, 2))": "amax",
    "torch.amax(x)": "amax",
    "x.amin(1, True)": "amin",
    "torch.amin(x, dim=[1])": "amin",
    "x.aminmax(dim=1)": "aminmax",
    "torch.aminmax(x)": "aminmax",
    "x[:1].expand(7, 4, 5).amax(0)": "amax",
    "x[0, 0, 0].max(0)": "reduce_max",
    "x.as_subclass(Tagged).softmax(1)": "softmax",
    "F.cross_entropy(x, torch.zeros(3, 5, dtype=torch.int64))": "log_probs",
    "F.cross_entropy(x, x)": "log_softmax",
    "x.logsumexp((1, 2))": "log_probs",
    "x.topk(2)": "topk",
    "torch.vmap(F.normalize)(x)": "l2_normalize",
    "torch.vmap(lambda row: row.argmax(0))(x)": "_argmax",
}
LEFT_TO_PYTORCH = [
    "x.long().max()",
    "F.one_hot(x.gt(0).long())",
    "x.max(x.flip(0))",
    "x[:0].softmax(1)",
    "x[:0].amax(1)",
    "torch.softmax(x, 1, out=torch.empty(0))",
]
MISTAKES = [
    "x.softmax(3)",
    "x.argmax(-4)",
    "x.amax((1, 1))",
    "x[:0].max()",
    "x[:0].max(0)",
    "x.long().softmax(0)",
    "F.normalize(x, dim=5)",
    "F.normalize(x.long())",
    "F.group_norm(x, 3)",
    "F.group_norm(x.double(), 2, x[0, :, 0])",
]


class Tagged(torch.Tensor):
    pass


def assert_same_under_override(expression):
    """Returns our operators that ran."""
    names = globals() | {"x": torch.randn(3, 4, 5), "F": F, "normalize": normalize}
    expected = eval(expression, names)
    with calls() as counts, override():
        result = eval(expression, names)
    assert type(result) is type(expected)
    assert_close(result, expected, check_stride=True)
    return set(ours(counts))


@pytest.mark.parametrize("expression", SPELLINGS)
def test_each_spelling_runs_our_op(expression, device):
    assert assert_same_under_override(expression) == {SPELLINGS[expression]}


@pytest.mark.parametrize("expression", LEFT_TO_PYTORCH)
def test_the_rest_runs_as_before(expression):
    assert assert_same_under_override(expression) == set()


@pytest.mark.fallback
@pytest.mark.parametrize("arguments", ["p=1", "out=x.clone()", "eps=torch.tensor(0.1)"])
def test_normalize_without_a_kernel(arguments):
    expression = f"F.normalize(x, {arguments})"
    assert assert_same_under_override(expression) == set()
    with strict(), pytest.raises(NotImplementedError, match="has no kernel"):
        assert_same_under_override(expression)


@pytest.mark.fallback
@pytest.mark.parametrize("expression", MISTAKES)
def test_a_mistake_raises_what_it_did(expression):
    names = globals() | {"x": torch.randn(3, 4, 5)}
    with pytest.raises((RuntimeError, IndexError)) as stock:
        eval(expression, names)
    with override(), pytest.raises(stock.type):
        eval(expression, names)


def layout_of(results):
    return [None if t is None else (t.shape, t.stride(), t.dtype) for t in results]


def assert_interchangeable(kernel, operator, *arguments):
    """An ATen operator gives the same tensors under override(), but for rounding."""
    expected = operator(*arguments)
    with calls() as counts, override():
        results = operator(*arguments)
    assert ours(counts) == {kernel: 1}
    if isinstance(results, torch.Tensor):
        results, expected = [results], [expected]
    assert layout_of(results) == layout_of(expected)
    tolerance = 32 * torch.finfo(arguments[0].dtype).eps
    assert_close(results, expected, rtol=tolerance, atol=tolerance)
    return expected


@LAYOUTS
@pytest.mark.parametrize("parameters", ["none", "alike", "float32"])
def test_group_norms_kernels_are_interchangeable(parameters, layout, dtype, device):
    x, grad = (layout(t).to(dtype) for t in (wave(2, 6, 3, 5) + 0.5, torch.randn(2, 6, 3, 5)))
    if device == "cuda":  # as F.group_norm does
        x, grad = x.contiguous(), grad.contiguous()
    is_mixed = parameters == "float32" and device == "cpu" and dtype.itemsize == 2
    weight, bias = torch.randn(2, 6).to(torch.float32 if is_mixed else dtype)
    if parameters == "none":
        weight = bias = None
    aten, sizes = torch.ops.aten, (2, 6, 15, 3)
    _, mean, rstd = assert_interchangeable(
        "group_norm", aten.native_group_norm, x, weight, bias, *sizes, 0.1
    )
    arguments = grad, x, mean, rstd, weight, *sizes, [True, weight is not None, bias is not None]
    assert_interchangeable("_group_norm_backward", aten.native_group_norm_backward, *arguments)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_softmaxes_kernels_are_interchangeable(name, dtype, device):
    forward, backward = (getattr(torch.ops.aten, f"_{name}{end}") for end in ("", "_backward_data"))
    for x in views_like(torch.randn(3, 1, 5, dtype=dtype)):
        (y,) = assert_interchangeable(name, forward, x, -1, False)
        assert_interchangeable(f"_{name}_backward", backward, x, y, -1, dtype)


@pytest.mark.parametrize("keepdim", [False, True])
def test_the_extremas_kernels_are_interchangeable(keepdim, device):
    for x in permutations_of(torch.randn(3, 1, 4, 5)):
        assert_interchangeable("reduce_max", torch.max, x, 2, keepdim)
        assert_interchangeable("amin", torch.amin, x, (0, 3), keepdim)
        assert_interchangeable("_argmin", torch.argmin, x, 0, keepdim)


@pytest.mark.parametrize("nested", [False, True], ids=["padded", "nested"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformers_keep_their_fast_path(nested):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), wave(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])

    @torch.no_grad()
    def encode():
        if nested:
            return encoder(torch.nested.nested_tensor([x[0], x[1, :3]])).to_padded_tensor(0)
        return encoder(x, src_key_padding_mask=padding)

    with calls() as counts, override():
        output = encode()
    assert counts["aten::_transformer_encoder_layer_fwd"] == 2
    assert not output[padding].any()
    assert_close(output, encode())


def test_it_reaches_the_softmax_inside_attention():
    attention, x = nn.MultiheadAttention(8, 2), wave(5, 2, 8)
    with calls() as counts, override():
        results = attention(x, x, x)
    assert ours(counts) == {"softmax": 1}
    assert_close(results, attention(x, x, x))


def everything(x):
    y = F.normalize(F.group_norm(x, 2)).softmax(1)
    return y.log_softmax(2).amax(0) + y.max(0)[0]


def test_derivatives_of_every_order():
    x = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    with override():
        assert torch.autograd.gradcheck(everything, x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(everything, x)


def operators_seen_by_a_mode(function, x):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    with Watching():
        function(x)
    return seen


def test_a_dispatch_mode_sees_pytorchs_operators():
    def function(x):
        return F.group_norm(x, 2).softmax(1).argmax()

    with calls() as counts, override():
        seen = operators_seen_by_a_mode(function, wave(2, 4, 3))
    assert seen == operators_seen_by_a_mode(function, wave(2, 4, 3))
    assert set(ours(counts)) == {"group_norm", "softmax", "_argmax"}


class Everything(nn.Module):
    def forward(self, x):
        return everything(x)


TRACERS = {
    "export": lambda x: torch.export.export(Everything(), (x,)).graph,
    "symbolic_trace": lambda x: torch.fx.symbolic_trace(Everything()).graph,
    "make_fx": lambda x: make_fx(everything)(x).graph,
    "jit.trace": lambda x: torchscript.trace(everything, x).code,
    "jit.script": lambda x: torchscript.script(Everything()).inlined_graph,
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_pytorchs_operators(tracer):
    with override():
        recorded = str(TRACERS[tracer](wave(2, 4, 3)))
    assert "softmax" in recorded
    assert "normops." not in recorded
    assert "normops::" not in recorded


def test_it_compiles_from_outside_and_from_inside():
    def inside(x):
        with override():
            return everything(x)

    x = wave(2, 4, 3)
    for function in (everything, inside, override()(everything)):
        compiled = torch.compile(function, backend="eager", fullgraph=True)
        assert_close(compiled(x), everything(x))
        with torch.compiler.set_stance("fail_on_recompile"), override():
            result = compiled(x)
        assert_close(result, everything(x))


def test_normalize_stays_the_function_that_it_was():
    with override():
        assert F.normalize is normalize is pickle.loads(pickle.dumps(normalize))
        assert list(inspect.signature(normalize).parameters) == ["input", "p", "dim", "eps", "out"]
        assert "input.norm(" in inspect.getsource(normalize)
        with torch.device("cpu"):  # a mode, which is handed the function first
            assert is_overridden()


def test_other_threads_are_left_alone():
    with override(), ThreadPoolExecutor(1) as pool:
        with calls() as counts:
            wave(3).softmax(0)
        assert ours(counts)
        assert not pool.submit(is_overridden).result()


def test_it_warns_once_if_a_gpu_is_in_use_and_has_no_kernels(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch_normops._fallback.NO_CUDA", "nvcc was not found")
    monkeypatch.setattr("torch_normops._fallback._warned_of_cuda", False)
    with pytest.warns(UserWarning, match="nvcc was not found") as caught, override(), override():
        pass
    assert [warning.filename for warning in caught] == [__file__]


FIRST_USE = """
import functools, torch, torch.nn.functional as F
seen, stock = [], F.normalize
@functools.wraps(stock)
def wrapper(*args):
    seen.append(args)
    return stock(*args)
F.normalize = wrapper
import torch_normops
with torch_normops.override():
    assert F.normalize(torch.tensor([[3e30, 4e30]])).all() and seen
"""


@pytest.mark.slow
def test_the_first_use_is_silent_and_keeps_an_applications_wrapper():
    assert run(sys.executable, "-W", "error::UserWarning", "-c", FIRST_USE) == ""
