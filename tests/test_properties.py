"""Random ranks, sizes, layouts and dims against float64."""

import math

import pytest
import torch
from checks import check_extrema, check_group_norm, check_l2_normalize, check_softmax
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES

pytestmark = pytest.mark.kernel
examples = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@st.composite
def tensors(draw, least_rank=1):
    sizes = st.lists(st.integers(1, 5) | st.integers(1, 70), min_size=least_rank, max_size=5)
    shape = draw(sizes.filter(lambda shape: math.prod(shape) < 50_000))
    order = draw(st.permutations(range(len(shape))))
    step = draw(st.sampled_from([1, 1, 2]))
    x = torch.empty_permuted(
        [step * shape[0], *shape[1:]], order, dtype=draw(st.sampled_from(DTYPES))
    )
    torch.manual_seed(draw(st.integers(0, 99)))
    return x.normal_()[::step]


def dims_of(x):
    return st.lists(st.integers(0, x.dim() - 1), min_size=1, unique=True)


@examples
@given(x=tensors(), name=st.sampled_from(["softmax", "log_softmax"]), data=st.data())
def test_softmax(x, name, data):
    dims = data.draw(dims_of(x))
    check_softmax(name, x, list(range(min(dims), max(dims) + 1)))


@examples
@given(x=tensors(), data=st.data())
def test_l2_normalize(x, data):
    check_l2_normalize(x, data.draw(dims_of(x)))


@examples
@given(x=tensors(), data=st.data())
def test_extrema(x, data):
    check_extrema(x.round_(), data.draw(dims_of(x)))


@examples
@given(
    x=tensors(least_rank=2), activation=st.sampled_from(["none", "silu", "gelu"]), data=st.data()
)
def test_group_norm(x, activation, data):
    channels = x.size(1)
    groups = data.draw(st.sampled_from([g for g in range(1, channels + 1) if channels % g == 0]))
    check_group_norm(x, groups, torch.randn(channels), torch.randn(channels), activation=activation)
