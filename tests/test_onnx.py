"""ONNX gets the nodes that PyTorch's own modules and functions give, by every way there."""

import copy
import io
from functools import cache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from networks import Everything, images
from support import channels_last, ops
from switching import small_network
from test_export import DECOMPOSITIONS, DYNAMIC_BATCH, EDGES
from test_norm_options import PAIRS as NORMS
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_normops
from torch_normops import functional, patch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", autouse=True)
def one_registry():
    """Each export would parse all of ONNX Script's functions again, in a third of its time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    once = staticmethod(cache(ONNXRegistry.from_torchlib))
    with mock.patch.object(ONNXRegistry, "from_torchlib", once):
        yield


def direct(model, x, **options):
    return torch.onnx.export(model.eval(), (x,), verbose=False, **options).model_proto


def through_torchscript(model, x):
    import onnx

    torch.onnx.export(model.eval(), (x,), file := io.BytesIO(), dynamo=False)
    return onnx.load_from_string(file.getvalue())


def from_a_program(model, x):
    return torch.onnx.export(torch.export.export(model.eval(), (x,)), verbose=False).model_proto


def decomposed(model, x):
    program = torch.export.export(model.eval(), (x,)).run_decompositions(DECOMPOSITIONS)
    return torch.onnx.export(program, verbose=False).model_proto


NATIVE_WAYS = [direct, through_torchscript, from_a_program]


def run(proto, x):
    import onnxruntime

    session = onnxruntime.InferenceSession(proto.SerializeToString())
    results = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    return tuple(map(torch.from_numpy, results))


def nodes(proto):
    return [node.op_type for node in proto.graph.node if node.op_type != "Constant"]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "last"])
@pytest.mark.parametrize("export", NATIVE_WAYS)
def test_a_patched_model_gives_stocks_nodes(export, layout):
    stock, x = small_network(), layout(torch.randn(2, 3, 4, 5))
    model = copy.deepcopy(stock)
    patch(model)
    proto, expected = export(model, x), export(stock, x)
    assert nodes(proto) == nodes(expected)
    assert_close(run(proto, x), run(expected, x), rtol=0, atol=0)


def with_counterparts(nn_functions, functions, x):
    return (
        nn_functions.group_norm(x, 2),
        nn_functions.softmax(x, 1),
        nn_functions.log_softmax(x, -1),
        nn_functions.normalize(x),
        *(functions.amax(x, (1, 2)), functions.amin(x, 1, True)),
        *(functions.argmax(x, 1), *functions.min(x, 2)),
    )


@pytest.mark.parametrize("export", NATIVE_WAYS)
def test_the_drop_ins_give_stocks_nodes(export):
    x = images()
    proto = export(Calling(lambda x: with_counterparts(functional, functional, x)), x)
    assert nodes(proto) == nodes(export(Calling(lambda x: with_counterparts(F, torch, x)), x))
    assert_close(run(proto, x), with_counterparts(F, torch, x))


@pytest.mark.parametrize("export", NATIVE_WAYS)
def test_logits_and_selection(export):
    def results(x):
        target = x.argmin(1)
        return (
            *functional.log_probs(x, target, temperature=0.7, softcap=2.0, entropy=True),
            functional.cross_entropy(x, target, label_smoothing=0.5),
            functional.linear_cross_entropy(x, x.T @ x, target),
            functional.logsumexp(x, 1),
            *functional.topk(x, 2),
            functional.filter_logits(x, temperature=0.7, top_k=5, top_p=0.8),
        )

    x = torch.randn(3, 9)
    assert_close(run(export(Calling(results), x), x), results(x))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "InstanceNorm2d"])
def test_the_norms_give_stocks_nodes(name):
    x, size = images(), 4 if name == "InstanceNorm2d" else 6
    stock, model = (getattr(package, name)(size) for package in (nn, torch_normops.nn))
    proto = direct(model, x)
    assert nodes(proto) == nodes(direct(stock, x))
    assert_close(run(proto, x)[0], stock(x))


@pytest.mark.parametrize("export", [direct, from_a_program, decomposed])
@pytest.mark.parametrize("name", NORMS)
def test_the_norms_with_their_options(name, export):
    own, w = torch.randn(3, 4), torch.randn(4)
    model, x = Calling(lambda x: tree_leaves(NORMS[name][0](x, own, w))), torch.randn(3, 4, 5, 4)
    assert_close(run(export(model, x), x), model(x))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_a_small_eps_survives_in_the_other_norms(name):
    norm, x = getattr(torch_normops.nn, name)(2, eps=1e-8), torch.tensor([[1e-5, -1e-5], [0, 0]])
    assert_close(run(direct(norm, x), x)[0], x / (1e-10 + 1e-8) ** 0.5)


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "last"])
@pytest.mark.parametrize("export", NATIVE_WAYS)
def test_every_drop_in(export, layout):
    model, x = Everything(), layout(images())
    assert_close(run(export(model, x), x), model(x))


def test_a_dynamic_batch():
    model, x = Everything(), images(7)
    assert_close(run(direct(model, images(), dynamic_shapes=DYNAMIC_BATCH), x), model(x))


@pytest.mark.parametrize("export", [direct, from_a_program])
def test_the_operators(export):
    model = Calling(lambda x: (*ops.group_norm(x, 2), ops.softmax(x, [1, 2]), ops.l2_normalize(x)))
    assert_close(run(export(model, x := images()), x), model(x))


@pytest.mark.parametrize("export", [*NATIVE_WAYS, decomposed])
@pytest.mark.parametrize("kind", ["patched", "module", "float64 module"])
def test_a_small_eps_survives_the_optimizer(kind, export):
    norm = (nn if kind == "patched" else torch_normops.nn).GroupNorm(1, 2, eps=1e-8)
    patch(norm)
    x = torch.tensor([[[1e-5, -1e-5]] * 2], dtype=torch.float64 if "64" in kind else None)
    proto = export(norm.to(x.dtype), x)
    assert_close(run(proto, x)[0], x / (1e-10 + 1e-8) ** 0.5)
    assert_close(run(proto, 0 * x)[0], 0 * x)


@pytest.mark.parametrize("export", NATIVE_WAYS)
def test_normalize_keeps_zero_vectors_and_the_range_of_float16(export):
    model = Calling(lambda x: (functional.normalize(x), functional.normalize(x, eps=0)))
    x = torch.tensor([[0, 0], [300, 400]], dtype=torch.float16)
    assert_close(run(export(model, x), x), (x / 500, x / 500))


@pytest.mark.parametrize("export", NATIVE_WAYS)
def test_float32_parameters_for_float16_input(export):
    norm, x = torch_normops.nn.GroupNorm(2, 4), images().half()
    assert_close(run(export(norm, x), x)[0], norm(x))


def test_the_decompositions_keep_the_edge_cases():
    model = Calling(
        lambda x: (ops.l2_normalize(x, [1]), *ops.aminmax(x, [1]), *ops.reduce_minmax(x, [1]))
    )
    assert_close(run(decomposed(model, EDGES), EDGES), model(EDGES), equal_nan=True)


def test_the_operator_of_cudas_autocast():
    model = Calling(lambda x: torch.ops.normops._widened_group_norm(x, 2)[0])
    proto = direct(model, x := images().half())
    assert "InstanceNormalization" in nodes(proto) or "GroupNormalization" in nodes(proto)
    assert_close(run(proto, x)[0], model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [2e19, 3e38, 1e-30])
def test_decomposed_group_norm_keeps_the_range(size):
    x = torch.tensor([[[size, -size]]])
    proto = decomposed(Calling(lambda x: ops.group_norm(x, 1, eps=0.0)[0]), x)
    assert_close(run(proto, x)[0], x.sign())
