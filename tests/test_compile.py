"""torch.compile, fake tensors, TorchScript and FX."""

import io
import pickle

import pytest
import torch
import torchscript
from networks import Everything, Normalizations, assert_same, images, values_and_gradients
from support import channels_last, ops, views_like
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from torch_normops import functional, random


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def operators_run_by(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events() if event.name.startswith("normops::")}


@pytest.mark.parametrize(
    ("backend", "layout"),
    [("aot_eager", torch.clone), pytest.param("inductor", channels_last, marks=pytest.mark.slow)],
)
def test_one_graph_serves_every_batch_size(backend, layout):
    model = Everything()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for samples in (3, 7, 2):
            x = layout(images(samples)).requires_grad_()
            torch._dynamo.mark_dynamic(x, 0)
            assert_same(values_and_gradients(compiled, x), values_and_gradients(model, x))
        assert operators_run_by(lambda: compiled(x)) == operators_run_by(lambda: model(x))


def test_every_size_dynamic():
    model = Normalizations()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(3, 4, 5, 6), torch.randn(7, 4, 9, 2)):
            assert_same(values_and_gradients(compiled, x), values_and_gradients(model, x))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_dim_varies_between_calls(backend):
    def reduce(x, dim):
        y = functional.normalize(functional.softmax(x, dim), dim=dim)
        return functional.max(y, dim), functional.argmin(y, dim), functional.amax(y, (dim, 1))

    compiled, x = torch.compile(reduce, backend=backend, fullgraph=True), images()
    for dim in (0, 2, -1, 0):
        ours, eager = compiled(x, dim), reduce(x, dim)
        assert type(ours[0]) is torch.return_types.max
        torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_batch_size_that_depends_on_data(layout):
    model, x = Everything(), images(6)

    def on_some(x, mask):
        chosen = x[mask]
        torch._check(chosen.size(0) > 0)
        return model(layout(chosen))

    compiled = torch.compile(on_some, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, error_on_recompile=True):
        for count in (1, 4):
            mask = torch.arange(6) < count
            torch.testing.assert_close(compiled(x, mask), on_some(x, mask))


def test_vmap_and_random_numbers_compile():
    def noisy(x, key):
        noise = random.truncated_normal(x.shape, key=key, counter=key.repeat(2))
        return functional.softmax(x + noise, 0)

    x, keys = torch.randn(3, 5), torch.randint(99, (3, 1))
    compiled = torch.compile(torch.vmap(noisy), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, keys), torch.vmap(noisy)(x, keys))


class Tagged(torch.Tensor):
    pass


class WithOwnRules(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.fallback
def test_compiled_subclasses_with_rules_of_their_own_fall_back():
    compiled = torch.compile(lambda x: functional.amax(x, 1), backend="eager", fullgraph=True)
    assert operators_run_by(lambda: compiled(images().as_subclass(Tagged))) == {"normops::amax"}
    assert operators_run_by(lambda: compiled(images().as_subclass(WithOwnRules))) == set()


@pytest.mark.parametrize("symbolic", [False, True])
def test_fake_results_have_the_real_strides(symbolic):
    def layouts(x):
        results = (
            ops.group_norm(x, 2),
            ops.softmax(x, [1]),
            ops.l2_normalize(x),
            ops.reduce_max(x, [1]),
        )
        return [(t.dtype, *map(int, t.shape), *map(int, t.stride())) for t in tree_leaves(results)]

    for x in views_like(torch.randn(3, 4, 5)):
        with FakeTensorMode(shape_env=ShapeEnv() if symbolic else None) as mode:
            fake = layouts(mode.from_tensor(x))
        assert fake == layouts(x)


@pytest.mark.parametrize("overlap", ["itself", "weight"])
def test_functionalized_in_place_op_refuses_overlap(overlap):
    def overwrite(x):
        if overlap == "itself":
            return ops.group_norm_(x[:1].expand_as(x), 2)
        return ops.group_norm_(x, 2, x[1])

    with pytest.raises(RuntimeError, match=f"group_norm_: .*{overlap}"):
        torch.func.functionalize(overwrite)(torch.randn(2, 4))


def saved_and_loaded(module):
    file = io.BytesIO()
    torchscript.save(module, file)
    return torchscript.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "jit.script": (Normalizations, lambda model, x: saved_and_loaded(torchscript.script(model))),
    "jit.trace": (Everything, lambda model, x: saved_and_loaded(torchscript.trace(model, x))),
    "symbolic_trace": (
        Everything,
        lambda model, x: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
    ),
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_older_tracers_keep_the_kernels(tracer):
    make_model, trace = TRACERS[tracer]
    model, x = make_model(), channels_last(images(5))
    traced = trace(model, channels_last(images(2)))
    assert_same(values_and_gradients(traced, x), values_and_gradients(model, x))
    assert [y.stride() for y in traced(x)[:4]] == [y.stride() for y in model(x)[:4]]
    assert operators_run_by(lambda: traced(x)) == operators_run_by(lambda: model(x))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("dim", [-1, -2, 1, (-1, -2), (0, -1)], ids=str)
@pytest.mark.parametrize("function", [functional.softmax, functional.log_softmax])
def test_a_trace_keeps_counting_dims_from_the_back(function, dim):
    traced, x = torchscript.trace(lambda x: function(x, dim), torch.randn(2, 3, 4)), images()
    torch.testing.assert_close(traced(x), function(x, dim), check_stride=True)


@pytest.mark.fallback
def test_fx_traces_the_maximum_of_a_constant_and_an_input():
    floor, x = torch.zeros(6), images()
    assert torch.equal(torch.fx.symbolic_trace(lambda x: functional.max(floor, x))(x), x.relu())
