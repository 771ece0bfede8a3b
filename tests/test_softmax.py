import math

import pytest
import torch
from checks import check_softmax
from support import (
    GEOMETRIES,
    WALKS,
    allocations,
    largest_allocation,
    ops,
    result_strides,
    shape_id,
    views_like,
)

from torch_normops import nn

pytestmark = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


@pytest.mark.parametrize("shape", GEOMETRIES, ids=shape_id)
def test_accuracy(name, shape, dtype, device):
    check_softmax(name, (4 * torch.randn(shape)).to(dtype), [1])


@pytest.mark.kernel
def test_tiny_float64_results_in_chunks_with_other_maxima(name):
    x = torch.full((2048,), -600.0, dtype=torch.float64)
    x[0], x[-1] = 0.81, 1.19
    check_softmax(name, x, [0])


@pytest.mark.parametrize("inner", [1, 3, 17, 300])
@pytest.mark.parametrize("length", [31, 64, 80, 128, 256, 700, 1024, 4096])
def test_terms_too_small_to_change_a_running_sum(name, length, inner, device):
    """Singly, or several together. With this gradient, both passes' errors have the same sign."""
    first = torch.tensor(0)
    grad = torch.full((length, inner), 1.001).index_fill(0, first, -1.001)
    for term in (2**-24, 2**-25, 2**-26, 2**-27):
        x = torch.full((length, inner), math.log(0.99 * term)).index_fill(0, first, 0)
        check_softmax(name, x, [0], grad)


def test_every_step_of_the_exponential(name, device):
    """Pairs whose difference runs finely from 0 to where the result underflows."""
    x = torch.linspace(0, -110, 2**17)
    check_softmax(name, torch.stack([x, torch.zeros_like(x)]), [0])


@pytest.mark.kernel
def test_row_too_long_to_keep_its_exponentials(name):
    check_softmax(name, 4 * torch.randn(2**21 + 1), [0])


@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
def test_accuracy_on_awkward_values(name, shape, dtype, device):
    ramp = torch.linspace(0, 1, shape[1]).view(1, -1, 1).expand(shape)
    confident = torch.full(shape, -16.7).index_fill(1, torch.tensor(0), 0)
    noise = torch.randn(shape)
    for x in (110 * ramp, -110 * ramp, ramp, confident, noise - 1000, noise + 1000, 300 * noise):
        check_softmax(name, x.to(dtype), [1])


@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
def test_minus_infinity_is_exact_and_spoils_nothing(name, shape, dtype, device):
    for masked in (slice(0, -2), slice(2, None), slice(1, -1), slice(0, None, 2)):
        x = torch.randn(shape).to(dtype)
        x[:, masked] = -math.inf
        y = check_softmax(name, x, [1])
        assert (y[:, masked] == (0 if name == "softmax" else -math.inf)).all()


@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
@pytest.mark.parametrize(
    ("where", "value"),
    [(slice(None), -math.inf), (0, math.nan), (-1, math.nan), (0, math.inf), (-1, math.inf)],
)
def test_undefined_rows_are_nan_and_only_those(name, shape, where, value, dtype, device):
    x = torch.randn(shape).to(dtype)
    x[1, where, -1] = value
    expected = torch.zeros(shape, dtype=torch.bool)
    expected[1, :, -1] = True
    assert torch.equal(getattr(ops, name)(x, [1]).isnan(), expected)


@pytest.mark.parametrize("axes", [[0], [1], [-1], [0, 1], [1, 2], [0, 1, 2]], ids=str)
def test_any_strides_of_input_and_gradient(name, axes, device):
    grads = list(views_like(torch.randn(5, 19, 7)))
    for x, grad in zip(views_like(torch.randn(5, 19, 7)), reversed(grads), strict=True):
        assert check_softmax(name, x, axes, grad).stride() == result_strides(x)


@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_input_with_float32_output(name, shape, narrow, device):
    y = check_softmax(name, torch.randn(shape).to(narrow), [1], dtype=torch.float32)
    assert y.dtype == torch.float32


@pytest.mark.parametrize(
    "source", [torch.float64, torch.bfloat16, torch.int64, torch.bool], ids=str
)
def test_dtype_casts_the_input_first(name, source, dtype, device):
    op, x = getattr(ops, name), (3 * torch.randn(4, 9)).to(source)
    y = op(x, [1], dtype)
    if (source, dtype) == (torch.bfloat16, torch.float32):
        # A kernel of its own, which a GPU sums in another order than that for float32 input.
        check_softmax(name, x, [1], dtype=dtype)
    else:
        assert torch.equal(y, op(x.to(dtype), [1]))
    assert y.dtype == dtype
    if x.is_floating_point():
        assert torch.autograd.grad(op(x.requires_grad_(), [1], dtype)[0, 0], x)[0].dtype == source


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_gradient_where_the_rounding_of_y_matters_most(name, narrow, device):
    grad = torch.randn(200_000, 3).sign() * (1 + torch.rand(200_000, 1))
    check_softmax(name, (4 * torch.randn(grad.shape)).to(narrow), [1], grad.to(narrow))


def test_rank_0_and_empty(name, device):
    op = getattr(ops, name)
    for axes in ([0], [-1]):
        assert op(torch.tensor(3.0), axes).tolist() == (1 if name == "softmax" else 0)
    for shape in [(0, 3), (3, 0)]:
        assert op(torch.empty(shape), [1]).shape == shape


def test_result_larger_than_the_cache(name, device):
    for shape in [(50, 50_257, 1), (1, 20, 131_072)]:
        check_softmax(name, torch.randn(shape), [1])


def test_makes_no_copy_of_permuted_or_16_bit_input(name):
    x = torch.randn(64, 32, 128).bfloat16().permute(2, 0, 1)
    with torch.profiler.profile() as profile:
        getattr(ops, name)(x, [1, 2], torch.float32)
    assert [event.name for event in profile.events()] == [f"normops::{name}"]
    assert largest_allocation(lambda: getattr(ops, name)(x, [1, 2])) == x.nbytes


@pytest.mark.kernel
@pytest.mark.parametrize("rows", [3, 49, 50])
def test_long_16_bit_rows_take_little_scratch(name, rows):
    x = torch.randn(rows, 100_000).bfloat16()
    assert x.nbytes <= sum(allocations(lambda: getattr(ops, name)(x, [1]))) <= 1.05 * x.nbytes


def test_the_module_takes_a_tuple_of_dims(name):
    module, x = {"softmax": nn.Softmax, "log_softmax": nn.LogSoftmax}[name], torch.randn(2, 3, 4)
    assert torch.equal(module(dim=(1, 2))(x), getattr(ops, name)(x, [1, 2]))
