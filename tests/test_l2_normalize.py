import math

import pytest
import torch
from checks import check_l2_normalize
from support import GEOMETRIES, WALKS, exponent_range, ops, result_strides, shape_id, views_like


@pytest.mark.parametrize("shape", GEOMETRIES, ids=shape_id)
def test_accuracy(shape, dtype, device):
    check_l2_normalize(torch.randn(shape).to(dtype), [1])


@pytest.mark.parametrize("inner", [1, 3, 17, 300])
@pytest.mark.parametrize("length", [31, 64, 112, 128, 256, 700, 1024, 2048, 4096])
def test_terms_too_small_to_change_a_running_sum(length, inner, device):
    """With this gradient, the errors of the squares and of the dot product have the same effect."""
    first = torch.tensor(0)
    for term in (2**-24, 2**-25, 2**-26, 2**-27):
        x = torch.full((length, inner), math.sqrt(0.99 * term)).index_fill(0, first, 1)
        check_l2_normalize(x, [0], grad=(-x).index_fill(0, first, 1.001))


def exponents_of(dtype):
    """From the subnormals up to where a norm of many elements is still a float64."""
    info = torch.finfo(dtype)
    return math.log2(info.tiny * info.eps) + 3, min(math.log2(info.max), 1010)


@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
def test_whole_finite_range(shape, dtype, device):
    low, high = exponents_of(dtype)
    # The float64 oracle's own norm would be subnormal below this.
    low = max(low, -1020)
    for exponent in torch.linspace(low, high, 13, dtype=torch.float64).tolist():
        x = (2 * torch.rand(shape, dtype=torch.float64) - 1) * 2**exponent
        # Scaled so that the gradient is representable too.
        grad = torch.randn(shape, dtype=torch.float64) * 2 ** (exponent / 2)
        check_l2_normalize(x.to(dtype), [1], grad=grad.to(dtype))


@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
def test_magnitudes_that_differ_along_and_between_vectors(shape, dtype, device):
    low, high = exponents_of(dtype)
    along = torch.linspace(low, high - 1, shape[1], dtype=torch.float64).view(1, -1, 1)
    between = torch.empty(shape[0], 1, shape[2], dtype=torch.float64).uniform_(low / 2, high - 1)
    for exponents in (along, along.flip(1), between):
        x = (1 + torch.rand(shape, dtype=torch.float64)) * exponents.exp2() / 2
        check_l2_normalize(x.to(dtype), [1])


@pytest.mark.parametrize(("size", "grad"), [(1e5, 1e34), (1e-6, 1e-37)])
def test_gradient_whose_product_with_the_input_is_out_of_range(size, grad, device):
    check_l2_normalize(torch.tensor([3.0, 4]) * size, [0], grad=torch.tensor([grad, 0]))


def test_gradient_near_the_maximum_for_an_input_near_the_minimum(device):
    _, dx = check_l2_normalize(torch.ones(64) * 2.0**-125, [0], grad=torch.tensor([16.0, -16] * 32))
    assert dx.abs().tolist() == [2.0**126] * 64


@pytest.mark.parametrize(
    ("wide", "least"), [(torch.float32, 1e-24), (torch.float64, 1e-289)], ids=str
)
def test_least_documented_gradient_for_a_subnormal_input(wide, least, device):
    x = torch.tensor([[1, 0], [1, 2]], dtype=wide) * 2.0 ** exponent_range(wide)[0]
    check_l2_normalize(x, [1], grad=torch.tensor([[1.1, 0.7]] * 2, dtype=wide) * least)


def test_ends_of_the_range(dtype, device):
    info = torch.finfo(dtype)
    for value in (info.max, info.tiny * info.eps):
        y = ops.l2_normalize(torch.full((4,), value, dtype=dtype))
        torch.testing.assert_close(y, torch.full_like(y, 0.5), rtol=info.eps, atol=0)


@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
@pytest.mark.parametrize("eps", [0.0, -1.0, 1e-3, 5.0])
def test_zero_vectors_and_eps(shape, eps, dtype, device):
    x = torch.randn(shape).to(dtype)
    x[0], x[1, 1:], x[2] = 0, 0, x[2] * 1e-2
    y, dx = check_l2_normalize(x, [1], eps)
    assert not y[0].any()
    assert eps > 0 or not dx[0].any()


@pytest.mark.parametrize(
    ("size", "eps"), [(0.0, 1e-60), (1e-44, 1e-42), (1e38, 1e45), (0.0, 1e-99)]
)
def test_eps_outside_float32(size, eps, device):
    x = torch.tensor([size, 0.0])
    assert ops.l2_normalize(x, None, eps).tolist() == pytest.approx([x[0].item() / eps, 0], 1e-6, 0)


def test_nan_and_infinity_follow_the_formula(dtype, device):
    x = torch.tensor([[1, math.nan], [1, math.inf], [0, 2]], dtype=dtype)
    expected = torch.tensor([[math.nan, math.nan], [0, math.nan], [0, 1]], dtype=dtype)
    torch.testing.assert_close(ops.l2_normalize(x, [1], 1e-12), expected, equal_nan=True)


@pytest.mark.parametrize("dims", [[0], [-1], [2, 0], [1, 2], [0, 1, 2]], ids=str)
def test_any_strides_of_input_and_gradient(dims, device):
    grads = list(views_like(torch.randn(5, 19, 7)))
    for x, grad in zip(views_like(torch.randn(5, 19, 7)), reversed(grads), strict=True):
        assert check_l2_normalize(x, dims, grad=grad)[0].stride() == result_strides(x)


def test_no_dim_means_one_vector(device):
    x = torch.randn(5, 19, 7)
    assert torch.equal(ops.l2_normalize(x), ops.l2_normalize(x.flatten(), [0]).view(x.shape))


def test_rank_0_and_empty(device):
    for dim in (None, [0], [-1]):
        assert ops.l2_normalize(torch.tensor(-4.0), dim).tolist() == -1
    for shape in [(0, 3), (3, 0)]:
        assert ops.l2_normalize(torch.empty(shape), [1]).shape == shape
