import itertools

import pytest
import torch
import torch.nn.functional as F
from checks import (
    assert_within,
    check_group_norm,
    check_widened_group_norm,
    exact_group_norm,
    with_gradients,
)
from support import (
    ACTIVATIONS,
    LAYOUTS,
    largest_allocation,
    ops,
    result_strides,
    shape_id,
    views_like,
)

from torch_normops._check import reference

# The CPU gives each small group a lane, and spreads a large one over all of them.
GROUP_SIZES = pytest.mark.parametrize("pixels", [9, 90], ids=["small groups", "large groups"])
# Groups, then the input's shape.
SHAPES = [
    (1, 3, 1, 50),
    (2, 5, 6),
    (4, 3, 200),
    (3, 2, 3, 7),
    (1, 2, 2, 9001),
    (2, 2, 6, 3000),
    (5, 3, 15, 4, 5),
    (4, 2, 16, 3, 5, 7),
    (17, 2, 17, 65),
    (32, 2, 320, 8, 8),
    (3, 1, 51, 1030),
    (1, 1, 40, 4097),
    (1, 1, 600, 2100),
    (8, 70, 512, 2),
    (2, 2, 4, 300),
    (2, 1, 2, 20_001),
    (7, 45, 21, 2),
    (37, 900, 37, 3),
    (3, 20, 6, 24),
    (3, 20, 3, 49),
    (2, 20, 48, 8),
    (2, 20, 386),
    (4, 70, 512, 9),
    (11, 2, 22, 115),
    (2, 1, 6, 16_385),
    (32, 1, 1024, 9),
    (2, 1, 14_000, 3),
    (3, 2, 48, 39),
    (4, 1, 2048, 33),
]


def parameters(channels, dtype):
    return torch.randn(channels).to(dtype), torch.randn(channels).to(dtype)


@LAYOUTS
@pytest.mark.parametrize("case", SHAPES, ids=shape_id)
def test_accuracy(case, layout, dtype, device):
    groups, *shape = case
    x = layout((2 * torch.randn(shape) + 1).to(dtype))
    assert check_group_norm(x, groups)[0].stride() == x.stride()
    check_group_norm(x, groups, *parameters(shape[1], dtype))


@pytest.mark.parametrize("activation", ["none", "silu"])
def test_wide_groups_of_short_channels(activation, dtype, device):
    """A vector then spans several channels, or the CPU gives each of those a lane."""
    for pixels in (*range(2, 19), 31, 32, 33, 63, 64, 65):
        x = torch.randn(2, 3 * 101, pixels) + 40 * torch.arange(2).view(2, 1, 1)
        check_group_norm(x.to(dtype), 3, *parameters(3 * 101, dtype), activation=activation)


def far_from_zero_with_an_outlier(pixels, dtype):
    """The saved mean is rounded by much of a deviation, and the outlier magnifies that."""
    x = 1024 + torch.rand(8, 1, 1) + torch.randn(8, 24, pixels) / 1000
    x[:, 5, 3] += 8
    return x.to(dtype)


@LAYOUTS
@pytest.mark.parametrize("pixels", [8, 300], ids=["small groups", "large groups"])
def test_gradient_at_an_outlier_far_from_zero(pixels, layout, dtype, device):
    x = layout(far_from_zero_with_an_outlier(pixels, dtype))
    check_group_norm(x, 1, eps=1e-12, grad=torch.ones_like(x))


@LAYOUTS
@pytest.mark.parametrize("create_graph", [False, True], ids=["once", "twice"])
@pytest.mark.parametrize("shape", [(1, 2, 20), (1, 2, 300), (1, 2, 9001)], ids=shape_id)
def test_weight_gradient_is_free_of_the_saved_means_rounding(shape, create_graph, layout, device):
    x = layout(4096 + torch.randn(shape)).requires_grad_()
    weight = torch.ones(2, requires_grad=True)
    y = ops.group_norm(x, 2, weight)[0]
    (grad,) = torch.autograd.grad(y.sum(), weight, create_graph=create_graph)
    # Each channel is a group, and so sums to 0.
    assert grad.abs().max() <= 1e-6 * y.abs().sum() / 2


def test_differentiable_gradient_at_an_outlier_far_from_zero(device):
    x = far_from_zero_with_an_outlier(300, torch.float32).requires_grad_()
    y, _, variance = ops.group_norm(x, 1)
    (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    # The sum of a normalized group is 0, whatever the input.
    assert (grad.abs() * variance.sqrt().unsqueeze(2)).max() <= 1e-5


@LAYOUTS
@pytest.mark.parametrize("case", [(2, 2, 6, 3000), (3, 1, 51, 1030), (2, 3, 46, 8)], ids=shape_id)
def test_accuracy_on_awkward_values(case, layout, dtype, device):
    groups, *shape = case
    noise = torch.randn(shape)
    outlier = noise.index_fill(2, torch.tensor(0), 3000)
    step = (torch.arange(shape[2]) % 128 < 32).expand(shape) * 100.1 + noise / 100
    early = (torch.arange(shape[2]) % 128 < 8).expand(shape) * 100.1 + noise / 100
    by_channel = noise + 100 * torch.randn(shape[1], 1)
    for x in (
        noise + 10_000,
        noise * 1e-3,
        outlier,
        step,
        early,
        by_channel,
        torch.full(shape, 777.7),
    ):
        check_group_norm(layout(x.to(dtype)), groups)


@LAYOUTS
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("case", [(2, 3, 6, 50), (4, 2, 40, 9, 9), (3, 7, 6, 5)], ids=shape_id)
def test_fused_activation(case, activation, layout, dtype, device):
    groups, *shape = case
    x = layout(torch.randn(shape).to(dtype))
    check_group_norm(x, groups, *parameters(shape[1], dtype), activation=activation)


@LAYOUTS
@pytest.mark.parametrize(
    "case",
    [(1, 2, 2, 9001), (1, 2, 3, 3001), (2, 2, 6, 3000), (3, 1, 51, 1030), (2, 1, 14_000, 3)],
    ids=shape_id,
)
def test_activation_gradient_over_several_chunks(case, layout, dtype, device):
    """The CPU leaves it in the input's gradient, which a second pass reads and overwrites."""
    groups, *shape = case
    x = layout(torch.randn(shape).to(dtype))
    check_group_norm(x, groups, *parameters(shape[1], dtype), activation="silu")


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_group_that_a_gpu_must_read_twice_for_its_gradient(activation, dtype, device):
    x = torch.randn(1, 2, 33_000).to(dtype)
    check_group_norm(x, 1, *parameters(2, dtype), activation=activation)


@LAYOUTS
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 16, 35), (1, 2, 16_500)], ids=shape_id)
def test_float32_output_from_16_bits(shape, narrow, activation, layout, device):
    x = layout(torch.randn(shape).to(narrow))
    check_widened_group_norm(x, 2, *parameters(shape[1], narrow), activation)


def test_float32_output_from_any_strides(device):
    for x in views_like(torch.randn(2, 4, 3, 5).bfloat16()):
        check_widened_group_norm(x, 2, *parameters(4, torch.float32))


@pytest.mark.parametrize(
    ("narrow", "size", "weight"),
    [(torch.float16, 2.0**-22, 2.0**14), (torch.bfloat16, 1e-20, 1.0), (torch.bfloat16, 1e20, 1.0)],
    ids=str,
)
def test_activation_gradient_that_float16_cannot_hold(narrow, size, weight, device):
    x, grad = torch.randn(2, 2, 4, 300)
    weights = torch.full((4,), weight)
    check_group_norm(x.to(narrow), 2, weights, activation="silu", grad=(size * grad).to(narrow))


def test_activation_gradient_whose_terms_are_beyond_float16(device):
    x = (torch.randn(1, 1, 300) * 2.0**-20).half()
    check_group_norm(x, 1, eps=1e-12, activation="silu", grad=torch.ones_like(x))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activation_keeps_its_relative_accuracy_in_the_tails(activation, device):
    # A group of one element standardizes to 0, so the bias is the activation's input.
    z = torch.cat([torch.linspace(-9, 9, 2001), torch.tensor([-1e10, -200, 200, 1e10])])
    y = ops.group_norm(torch.zeros(1, len(z)), len(z), None, z, 1e-5, activation)[0][0]
    z = z.double()
    gates = {
        "silu": z.sigmoid(),
        "gelu": (-z / 2**0.5).erfc() / 2,
        "gelu_tanh": (2 * (2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)).sigmoid(),
    }
    assert_within(y, z * gates[activation], 2e-5 * (z * gates[activation]).abs() + 1e-38)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_slope_does_not_cancel_where_the_gate_is_near_one(activation, device):
    """With a weight of 0, a whole channel has the same error, which its sums would add up."""
    x, z = torch.zeros(1, 2001), torch.linspace(3, 20, 2001)
    ours, exact = (
        with_gradients(
            lambda z, norm=norm: norm(x.to(z.dtype), len(z), None, z, 1e-5, activation)[0],
            [z.to(dtype)],
            torch.ones_like(x, dtype=dtype),
        )[1]
        for norm, dtype in [(ops.group_norm, torch.float32), (exact_group_norm, torch.float64)]
    )
    assert_within(ours, exact, 2 * torch.finfo(torch.float32).eps)


@pytest.mark.parametrize("kinds", [*itertools.product([None, "own", "float32"], repeat=2)], ids=str)
def test_each_parameter_is_optional_and_may_be_float32(kinds, dtype, device):
    weight, bias = (
        kind and torch.randn(12).to(dtype if kind == "own" else torch.float32)[::2]
        for kind in kinds
    )
    check_group_norm(torch.randn(3, 6, 20).to(dtype), 2, weight, bias, activation="silu")


@LAYOUTS
@pytest.mark.parametrize("activation", ["none", "silu"])
@pytest.mark.parametrize("sample", [(4, 9), (4, 90), (200, 4)], ids=shape_id)
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)], ids=str)
def test_any_subset_of_inputs_may_need_a_gradient(wanted, sample, activation, layout, device):
    x, grad = torch.randn(2, 2, *sample)
    inputs = [layout(x), *parameters(sample[0], torch.float32)]
    arguments = inputs[0], 2, *inputs[1:], 1e-5, activation
    _, *all_grads = check_group_norm(*arguments, grad=grad)
    leaves = [inputs[i].requires_grad_() for i in wanted]
    grads = torch.autograd.grad(ops.group_norm(*arguments)[0], leaves, grad)
    assert all(torch.equal(ours, all_grads[i]) for ours, i in zip(grads, wanted, strict=True))


@LAYOUTS
@GROUP_SIZES
@pytest.mark.parametrize("which", [1, 2], ids=["mean", "variance"])
def test_statistics_are_differentiable(which, pixels, layout, device):
    x, grad = layout(torch.randn(3, 20, pixels)).requires_grad_(), torch.randn(4, 3).t()
    (ours,) = torch.autograd.grad(ops.group_norm(x, 4)[which], x, grad)
    (exact,) = torch.autograd.grad(reference.group_norm(x, 4)[which], x, grad.double())
    assert_within(ours, exact, 1e-5 * exact.abs().max())


def test_any_strides_of_input_and_gradient(device):
    shape, (weight, bias) = (3, 6, 5, 4), parameters(6, torch.float32)
    grads = list(views_like(torch.randn(shape)))
    for x, grad in zip(views_like(torch.randn(shape)), reversed(grads), strict=True):
        assert check_group_norm(x, 2, weight, bias, grad=grad)[0].stride() == result_strides(x)


@GROUP_SIZES
def test_small_gradient_for_a_variance_near_the_maximum(pixels, device):
    x, grad = torch.randn(2, 2, 6, pixels, dtype=torch.float64)
    check_group_norm(x * 2.0**490, 3, grad=grad * 2.0**-80)


@GROUP_SIZES
def test_negative_eps_follows_the_formula(pixels, device):
    check_group_norm(torch.randn(2, 4, pixels), 2, eps=-0.1)
    assert ops.group_norm(torch.randn(2, 4, pixels), 2, eps=-100.0)[0].isnan().all()


def test_empty_batch(device):
    x, weight = torch.empty(0, 4, 3, requires_grad=True), torch.ones(4, requires_grad=True)
    y, mean, variance = ops.group_norm(x, 2, weight)
    y.sum().backward()
    assert (y.shape, mean.shape, variance.shape) == (x.shape, (0, 2), (0, 2))
    assert weight.grad.tolist() == [0] * 4


@LAYOUTS
def test_result_larger_than_the_cache(layout, device):
    check_group_norm(layout(torch.randn(1, 32, 140_001)), 4, *parameters(32, torch.float32))


@LAYOUTS
def test_backward_saves_one_full_size_tensor_and_needs_little_scratch(layout):
    x, saved = layout(torch.randn(4, 64, 64, 64)).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, mean, variance = ops.group_norm(x, 8, activation="gelu")
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in (variance, mean, x)]
    weight = torch.ones(64)
    arguments = (
        y,
        None,
        None,
        mean,
        variance,
        x,
        8,
        weight,
        None,
        1e-5,
        "gelu",
        [False, True, False],
    )
    with torch.no_grad():
        assert largest_allocation(lambda: ops._group_norm_backward(*arguments)) < x.nbytes / 50


def test_bias_gradient_of_samples_that_cancel():
    half = 1 + torch.rand(2048, 8)
    grad, bias = torch.cat([half, -half[torch.randperm(2048)]]), torch.zeros(8, requires_grad=True)
    ops.group_norm(torch.randn(4096, 8), 2, None, bias)[0].backward(grad)
    assert bias.grad.abs().max() <= 1e-5 * grad.max()


def test_gradient_whose_sum_over_a_channel_is_beyond_float32():
    x = torch.randn(1, 1, 2**17)
    check_group_norm(x, 1, grad=1e34 * (1 + torch.rand_like(x)))


def test_only_some_groups_of_a_sample_begin_with_outliers(dtype):
    x = torch.randn(2, 11, 1000) / 100
    x[:, ::3, :64] += 1000
    check_group_norm(x.to(dtype), 11)


def test_leading_outliers_whose_squares_overflow_around_their_own_mean():
    x = torch.zeros(1, 1, 4096).index_fill_(2, torch.arange(64), 1e18)
    check_group_norm(x, 1)


@GROUP_SIZES
def test_large_constant_group_has_no_variance(pixels):
    y, mean, variance = ops.group_norm(torch.full((2, 4, pixels), 1e30), 2)
    assert not y.any()
    assert not variance.any()
    assert torch.equal(mean, torch.full((2, 2), 1e30))


@LAYOUTS
@pytest.mark.parametrize(("activation", "bias"), [("silu", -20), ("gelu", -6)])
def test_bfloat16_gradient_far_in_an_activations_tail(activation, bias, layout, device):
    """The slopes there are tiny, but bfloat16 has the range for them."""
    x = layout((0.7 * torch.arange(2 * 32 * 300)).sin().view(2, 32, 300).bfloat16())
    grad = torch.randn(x.shape).bfloat16()
    weights, biases = torch.full([32], 0.1), torch.full([32], float(bias))
    dx = check_group_norm(x, 2, weights, biases, activation=activation, grad=grad)[1]

    exact_x = x.double().requires_grad_()
    z = F.group_norm(exact_x, 2, weights.double(), biases.double())
    (exact,) = torch.autograd.grad(getattr(F, activation)(z), exact_x, grad.double())
    torch.testing.assert_close(dx.double(), exact, rtol=0, atol=2**-7 * exact.abs().max().item())
