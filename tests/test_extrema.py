import math

import pytest
import torch
from checks import check_extrema, with_gradients
from support import (
    GEOMETRIES,
    NAN_BITS,
    WALKS,
    largest_allocation,
    ops,
    shape_id,
    special_value,
    views_like,
)

DIM_SETS = [[0], [1], [-1], [0, 1], [2, 0], [2, 1], [0, 1, 2]]


def with_ties(shape):
    """Few distinct values, both zeros among them, and often a zero for the extreme."""
    x = torch.randint(-2, 1, shape).float()
    return torch.where((x == 0) & (torch.rand(shape) < 0.5), -0.0, x)


def sprinkled(shape, value, per_slice):
    return torch.randn(shape).masked_fill(torch.rand(shape) < per_slice / shape[1], value)


@pytest.mark.parametrize("shape", GEOMETRIES, ids=shape_id)
def test_values_and_indices(shape, dtype, device):
    ramp = torch.arange(shape[1]).view(1, -1, 1).expand(shape).contiguous() / 8
    for x in (
        torch.randn(shape),
        with_ties(shape),
        ramp,
        sprinkled(shape, math.nan, 1.5),
        sprinkled(shape, math.inf, 2),
        torch.full(shape, -math.inf),
    ):
        check_extrema(x.to(dtype), [1])


@pytest.mark.parametrize("kind", NAN_BITS)
@pytest.mark.parametrize("shape", WALKS, ids=shape_id)
def test_any_nan_beats_infinity(shape, kind, dtype, device):
    x = torch.randn(shape).to(dtype)
    x[:, 0], x[:, 1], x[:, -2] = math.inf, -math.inf, special_value(kind, dtype)
    check_extrema(x, [1])


@pytest.mark.parametrize("dims", DIM_SETS, ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 4), (33, 3, 40), (2, 70, 1)], ids=shape_id)
def test_indices_are_logical_whatever_the_strides(shape, dims, device):
    for values in (
        torch.randn(shape),
        with_ties(shape),
        -with_ties(shape),
        sprinkled(shape, math.nan, 0.1),
    ):
        for x in views_like(values):
            check_extrema(x, dims)


def test_kept_dims_between_reduced_ones(device):
    for x in views_like(with_ties((34, 2, 35, 3))):
        for dims in ([0, 2], [0, 2, 3], [1, 3], [2]):
            check_extrema(x, dims)


@pytest.mark.parametrize("dims", [None, [0, 1], [1], [1, 2]], ids=str)
def test_dense_permutations_are_not_copied(dims):
    x = torch.randn(100, 110, 120).permute(2, 0, 1)
    assert largest_allocation(lambda: ops.reduce_minmax(x, dims)) < x.nbytes / 20


def test_keepdim_rank_0_and_empty_batch(device):
    x = torch.randn(2, 3, 4)
    assert [t.shape for t in ops.reduce_minmax(x, [0, 2], True)] == [(1, 3, 1)] * 4
    assert ops.amax(x, None, True).shape == (1, 1, 1)
    assert ops.amax(x).shape == ()
    for dim in (None, [0], [-1]):
        assert [t.tolist() for t in ops.reduce_max(torch.tensor(3.0), dim, True)] == [3, 0]
    assert [t.shape for t in ops.reduce_min(torch.empty(0, 3), [1])] == [(0,)] * 2


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (lambda x: ops.reduce_max(x, [1])[0], lambda x: x.max(1)[0]),
        (lambda x: ops.reduce_min(x, [0], True)[0], lambda x: x.min(0, True)[0]),
        (lambda x: ops.reduce_max(x, [2, 0])[0], lambda x: x.transpose(0, 1).flatten(1).max(1)[0]),
        (lambda x: sum(ops.reduce_minmax(x, [2])[::2]), lambda x: x.min(2)[0] + x.max(2)[0]),
        (lambda x: ops.amax(x, [0, 2]), lambda x: x.amax((0, 2))),
        (lambda x: ops.amin(x, [1], True), lambda x: x.amin(1, True)),
        (lambda x: sum(ops.aminmax(x, [1])), lambda x: x.amin(1) + x.amax(1)),
        (lambda x: ops.amax(x), lambda x: x.amax()),
        (lambda x: ops._max(x), lambda x: x.max()),
        (lambda x: ops._min(x), lambda x: x.min()),
    ],
)
@pytest.mark.parametrize("has_nan", [False, True])
def test_gradients_at_ties_and_nan_follow_pytorch(ours, stock, has_nan, device):
    x = with_ties((4, 5, 6)).double()
    if has_nan:
        x[1, 2, 3] = x[1, 4, 3] = math.nan
    grad = torch.randn_like(stock(x))
    expected = with_gradients(stock, [x], grad)
    torch.testing.assert_close(with_gradients(ours, [x], grad), expected, equal_nan=True)


def test_float16_gradient_among_more_ties_than_it_can_count(device):
    x = torch.zeros(2**17, dtype=torch.float16)
    _, grad = with_gradients(ops.amax, [x], torch.tensor(1024.0))
    assert (grad == 2**-7).all()
