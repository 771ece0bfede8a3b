"""LayerNorm and RMSNorm against float64: shapes, options, layouts, range and known hard cases."""

import math

import pytest
import torch
from checks import assert_same_bits, assert_within, with_gradients
from norm_checks import NAMES, check_both_norms, check_layer_norm
from support import (
    ACTIVATIONS,
    GEOMETRIES,
    WALKS,
    allocations,
    exponent_range,
    ops,
    result_strides,
    shape_id,
    threads,
    views_like,
    wave,
)
from torch.testing import assert_close

from torch_normops import functional
from torch_normops._check import accuracy

EACH_NORM = pytest.mark.parametrize("name", NAMES)
EACH_WALK = pytest.mark.parametrize("shape", WALKS, ids=shape_id)


@pytest.mark.parametrize("shape", GEOMETRIES, ids=shape_id)
def test_geometries(shape, device):
    check_both_norms(torch.randn(shape) + 3, [1])


@EACH_WALK
def test_dtypes(shape, dtype, device):
    x = torch.randn(shape).to(dtype)
    check_both_norms(x, [1])
    check_layer_norm("layer_norm", x, [1], None, torch.randn(shape[1]), residual=x.flip(0))


@pytest.mark.parametrize("shape", [(5, 70, 1), (3, 6, 40)], ids=shape_id)
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations(activation, shape, dtype, device):
    x, parameters = torch.randn(shape).to(dtype), torch.randn(2, shape[1])
    check_layer_norm("layer_norm", x, [1], *parameters, 1e-5, activation, 0.0, 0.2)


@EACH_WALK
@pytest.mark.parametrize("lines", [1, 5])
def test_parameters_for_each_sample(lines, shape, device):
    x = torch.randn(2, lines, *shape[1:]).bfloat16()
    weight, bias = torch.randn(2, 2, 1, shape[1], 1).bfloat16()
    check_layer_norm("layer_norm", x, [2], weight, bias, weight_offset=1.0, residual=x.flip(0))
    check_layer_norm("rms_norm", x, [2], weight.float(), None, 1e-5, "gelu")


@pytest.mark.parametrize("dims", [[3], [1], [1, 2], [1, 3], [0, 1, 2, 3]], ids=str)
def test_any_strides(dims, device):
    values = torch.randn(2, 3, 4, 5)
    shared = torch.randn(*(values.size(dim) for dim in dims), 2).unbind(-1)
    sizes = [size if dim == 0 or dim in dims else 1 for dim, size in enumerate(values.shape)]
    for x, other in zip(views_like(values), [*views_like(values)][::-1], strict=True):
        y, *_ = check_layer_norm("layer_norm", x, dims, *shared, grad=other)
        assert y.stride() == result_strides(x)
        check_layer_norm("rms_norm", x, dims, torch.randn(sizes), residual=x)
        check_layer_norm("rms_norm", x, dims, residual=other)


@EACH_NORM
@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 4), (0, 5, 2), (2, 0, 3), (2, 5, 0)], ids=str)
def test_single_and_no_elements(name, shape, device):
    x, dims = torch.randn(shape), [min(1, max(len(shape) - 1, 0))]
    check_layer_norm(name, x, dims, *torch.randn(2, *shape[dims[0] :][:1]), residual=x)
    if len(shape) == 3:
        check_layer_norm(name, x, dims, *torch.randn(2, *shape[:2], 1))


@EACH_NORM
@pytest.mark.parametrize(
    "shape", [(3, 7, 1), (3, 300, 1), (2, 20_000, 1), (2, 600, 17)], ids=shape_id
)
def test_the_whole_finite_range(name, shape, dtype, device):
    """Without eps, scaling by a power of two changes nothing but the input's gradient."""
    low, high = exponent_range(dtype)
    x, weight = (torch.randint(-7, 8, shape) + 0.0).to(dtype), torch.rand(shape[1]).to(dtype)
    x[:, 0], x[:, 1] = 7, -7
    y, dx, dw = check_layer_norm(name, x, [1], weight, eps=0.0, grad=(grad := torch.randn_like(x)))
    for exponent in (low, low + 20, high // 2, high - 3):
        scaled = (x.double() * 2.0 ** (exponent // 2) * 2.0 ** (exponent - exponent // 2)).to(dtype)
        ours = with_gradients(
            lambda x, w: getattr(ops, name)(x, [1], w, None, 0.0), [scaled, weight], grad
        )
        pairs = [(ours[0], y), (ours[2], dw)]
        pairs += [((ours[1].double() * 2.0**exponent), dx)] * (exponent == high // 2)
        for actual, expected in pairs:
            bound = accuracy.gradient_bound(expected.abs().amax(), dtype)
            assert_within(actual, expected.double(), bound)


@EACH_NORM
@EACH_WALK
def test_what_is_not_finite_stays_in_its_line(name, shape, device):
    x = torch.randn(shape)
    x[0, 1, 0], x[1, -1, -1] = math.nan, math.inf
    check_layer_norm(name, x, [1], *torch.randn(2, shape[1]))


@EACH_WALK
def test_far_from_zero(shape, device):
    check_layer_norm("layer_norm", torch.randn(shape) + 1e5, [1], *torch.randn(2, shape[1]))


def test_an_infinity_gives_the_same_gradient_fused_or_composed(device):
    x, weight = torch.tensor([[math.inf, 1, 2], [1, 2, 3]]), torch.ones(3, requires_grad=True)
    grads = [
        torch.autograd.grad(ops.rms_norm(x, [1], weight).sum(), weight, create_graph=composed)[0]
        for composed in (False, True)
    ]
    assert_close(grads, [torch.tensor([math.nan, 0.925819, 1.388729])] * 2, equal_nan=True)


def test_relu_gives_zero_where_a_slope_of_zero_would_not(device):
    x, bias = torch.zeros(1, 3), torch.tensor([-math.inf, -1.0, math.nan])
    y = ops.layer_norm(x, [1], None, bias, 1e-5, "relu")
    assert_same_bits(y, torch.tensor([[0.0, 0.0, math.nan]]))
    grad = torch.tensor([[math.inf, math.nan, 2.0]])
    grads = with_gradients(lambda b: ops.layer_norm(x, [1], None, b, 1e-5, "relu"), [bias], grad)
    assert grads[1].tolist() == [0, 0, 2]


def test_rms_norm_where_pytorch_gives_zeros(device):
    y = functional.rms_norm(torch.tensor([3e19, -4e19]), [2])
    assert_close(y, torch.tensor([0.848528, -1.131371]))


def test_rms_norms_default_eps_is_that_of_float32(device):
    y = functional.rms_norm((0.03 * wave(64)).bfloat16(), [64])
    assert y[2].item() == pytest.approx(1.405, abs=2**-8)


@pytest.mark.parametrize("width", [1, 24])
def test_constant_rows_give_the_bias(width, dtype, device):
    x = torch.full((5, width), 54321.0).to(dtype)
    parameters = (torch.full([width], value, dtype=dtype) for value in (1.5, 0.25))
    y, _, dw, _ = with_gradients(
        lambda x, w, b: functional.layer_norm(x, [width], w, b),
        [x, *parameters],
        torch.ones_like(x),
    )
    assert (y.unique().tolist(), dw.unique().tolist()) == ([0.25], [0])


@pytest.mark.parametrize("dim", [0, 1])
def test_a_bfloat16_bias_gradient_is_summed_in_float32(dim, device):
    x, bias = (
        torch.randn(8, 4096).bfloat16().movedim(0, dim).contiguous(),
        torch.zeros(8).bfloat16(),
    )
    _, grad = with_gradients(
        lambda b: functional.layer_norm(x, [8], None, b, dim=dim), [bias], torch.ones_like(x)
    )
    assert grad.tolist() == [4096] * 8


def test_many_lines_lose_nothing_in_a_parameters_gradient(device):
    x, grad = torch.randn(20_000, 32), torch.full((20_000, 32), 0.1)
    _, db = with_gradients(lambda b: ops.layer_norm(x, [1], None, b), [torch.zeros(32)], grad)
    assert_close(db, torch.full([32], 2000.0), rtol=1e-6, atol=0)


@pytest.mark.kernel
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (3, 900, 70, 1),
        (2, 3, 40_002, 1),
        (2, 5000, 7, 1),
        (2, 1, 30, 3001),
        (2, 1, 600, 100),
        (2, 9, 3000, 3),
    ],
    ids=shape_id,
)
def test_parameter_gradients_have_the_same_bits_at_any_thread_count(shape, per_sample):
    sizes = (shape[0], 1, shape[2], 1) if per_sample else shape[2:3]
    inputs, grad = [torch.randn(shape), *torch.randn(2, *sizes)], torch.randn(shape)
    with threads(1):
        _, *expected = check_layer_norm("layer_norm", inputs[0], [2], *inputs[1:], grad=grad)
    for count in (2, 3, 8):
        with threads(count):
            _, *ours = with_gradients(lambda x, w, b: ops.layer_norm(x, [2], w, b), inputs, grad)
        assert_same_bits(ours, expected)


@EACH_NORM
def test_either_result_of_a_residual_norm_alone_has_a_gradient(name, device):
    x, residual, weight = *torch.randn(2, 3, 40), torch.randn(40)
    for index in (0, 1):

        def apart(x, residual, index=index):
            return (getattr(ops, name)(x + residual, [1], weight), x + residual)[index]

        def fused(x, residual, index=index):
            return getattr(ops, "add_" + name)(x, residual, [1], weight)[index]

        assert_close(*(with_gradients(f, [x, residual], x.cos()) for f in (fused, apart)))


def test_backward_keeps_the_sum_and_the_parameters_alone():
    x, residual, weight = (torch.randn(size, requires_grad=True) for size in [(3, 8), (3, 8), 8])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        _, total = functional.add_rms_norm(x, residual, [8], weight, activation="silu")
    assert saved == [total.data_ptr(), weight.data_ptr()]


@pytest.mark.parametrize("shape", [(2048, 768, 1), (8192, 128, 1), (4, 96, 3136)], ids=shape_id)
def test_scratch_is_under_a_twentieth_of_the_input(shape):
    x, parameters = torch.randn(shape).bfloat16(), torch.randn(2, shape[1]).bfloat16()
    options = [1], *parameters, 1e-5, "none", 0.0, 0.0
    for call in (
        lambda: ops.layer_norm(x, *options),
        lambda: ops._layer_norm_backward(x, None, x, *options, True, [True] * 3),
    ):
        assert sum(allocations(call)) < 1.05 * x.nbytes
