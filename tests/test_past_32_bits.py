"""Every family past 2^31 elements, in total and along one dim, forward and backward.

A tensor takes 4.1 GiB, and a test holds three at most. Most are one small tile over and over, so
that every element of a result is known from the float64 formula on the tile.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same_bits, assert_within, with_gradients
from processes import ROOT
from support import ops
from torch.utils import cpp_extension

from torch_normops import random
from torch_normops._check import accuracy, reference
from torch_normops._ops import OPERATORS

pytestmark = pytest.mark.large
DTYPE = torch.bfloat16
# No power of two is a multiple of a tile, so an offset that wrapped around would find other values.
LENGTH = 33 * 2**26
SPIKE = 2**31 + 12_345
# The tile's shape, and the dim along which it repeats.
TILINGS = {
    "one row": ((1, 132, 1), 1),
    "rows": ((3, 704, 1), 0),
    "short rows": ((24, 11, 1), 0),
    "long columns": ((1, 33, 64), 1),
    "wide columns": ((1, 33, 16), 2),
}


@pytest.fixture(scope="module", autouse=True)
def reused_memory(request, tmp_path_factory):
    if not any(item.get_closest_marker("on_cpu") for item in request.session.items):
        return
    source, directory = ROOT / "tests/pools/huge.cpp", tmp_path_factory.mktemp("pool")
    cpp_extension.load(
        "pool",
        str(source),
        extra_cflags=["-std=c++20"],
        build_directory=str(directory),
        is_python_module=False,
    )


class Tiled:
    """An input and a gradient, which to save memory is the same storage one step further on."""

    def __init__(self, name):
        shape, self.dim = TILINGS[name]
        self.repeats, step_dim = LENGTH // math.prod(shape), min(self.dim, 1)
        self.tile = (torch.randn(shape) + 0.5).to(DTYPE)
        self.grad_tile = self.tile.roll(-1, step_dim)
        sizes = [size * self.repeats if dim == self.dim else size for dim, size in enumerate(shape)]
        length = sizes[step_dim]
        sizes[step_dim] += 1
        storage = torch.empty(sizes, dtype=DTYPE)
        self.x, self.grad = (storage.narrow(step_dim, start, length) for start in (0, 1))
        self.first_tile(self.x).copy_(self.tile)
        filled = shape[self.dim]
        while filled < self.x.size(self.dim):
            self.x.narrow(self.dim, filled, filled).copy_(self.x.narrow(self.dim, 0, filled))
            filled *= 2
        storage.select(step_dim, -1).copy_(storage.select(step_dim, 0))

    def first_tile(self, tensor):
        return tensor.narrow(self.dim, 0, self.tile.size(self.dim))

    def assert_repeats(self, result, exact, bound):
        """The first tile is right, and every other has the bits of the one before it."""
        assert_within(self.first_tile(result), exact, bound)
        words = result.flatten(self.dim).view(torch.int64)
        period = words.size(-1) // self.repeats
        assert torch.equal(words[..., period:], words[..., :-period])

    def assert_gradient_repeats(self, result, exact):
        self.assert_repeats(result, exact, 2 * torch.finfo(DTYPE).eps * exact.abs().max())


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        *[("softmax", tiling) for tiling in TILINGS],
        ("log_softmax", "one row"),
        ("log_softmax", "short rows"),
        ("l2_normalize", "one row"),
        ("l2_normalize", "wide columns"),
    ],
)
def test_softmax_and_l2_normalize(name, tiling, device):
    tiled = Tiled(tiling)
    copies = tiled.repeats if tiled.dim == 1 else 1  # of the tile in each line
    formula = {
        "softmax": lambda x: reference.softmax(x, [1]) / copies,
        "log_softmax": lambda x: reference.log_softmax(x, [1]) - math.log(copies),
        "l2_normalize": lambda x: F.normalize(x) / math.sqrt(copies),
    }[name]
    exact, exact_dx = with_gradients(formula, [tiled.tile.double()], tiled.grad_tile)
    y, dx = with_gradients(lambda x: getattr(ops, name)(x, [1]), [tiled.x], tiled.grad)
    tiled.assert_repeats(y, exact, accuracy.ulp(exact, DTYPE))
    if name == "log_softmax":
        # The backward pass starts from y, which near -21 has only three bits after the point.
        grad, saved = tiled.grad_tile.double(), tiled.first_tile(y).double()
        exact_dx = grad - saved.exp() * copies * grad.sum(1, keepdim=True)
    tiled.assert_gradient_repeats(dx, exact_dx)


@pytest.mark.parametrize("tiling", ["one row", "rows", "wide columns"])
def test_layer_norm(tiling, device):
    tiled = Tiled(tiling)
    weights = [] if tiled.dim == 1 else [torch.rand(tiled.tile.size(1)) + 0.5]
    formula = OPERATORS["layer_norm"].formula
    exact, exact_dx, *exact_sums = with_gradients(
        lambda x, *w: formula(x, [1], *w), [tiled.tile.double(), *weights], tiled.grad_tile
    )
    y, dx, *sums = with_gradients(
        lambda x, *w: ops.layer_norm(x, [1], *w), [tiled.x, *weights], tiled.grad
    )
    tiled.assert_repeats(y, exact, accuracy.ulp(exact, DTYPE) + 1e-5)
    tiled.assert_gradient_repeats(dx, exact_dx)
    for ours, one_tile in zip(sums, exact_sums, strict=True):
        assert_within(ours / tiled.repeats, one_tile, 1e-5 * one_tile.abs().max())


@pytest.mark.parametrize("tiling", ["one row", "long columns"])
def test_variance(tiling, device):
    tiled = Tiled(tiling)
    exact = torch.var_mean(tiled.tile.double(), 1, correction=0)
    for ours, expected in zip(ops.var_mean(tiled.x, [1], 0), exact, strict=True):
        assert_within(ours, expected, accuracy.ulp(expected, DTYPE) + 1e-5)


@pytest.mark.parametrize("tiling", ["one row", "rows"])
def test_log_probs(tiling, device):
    tiled = Tiled(tiling)
    repeats, x = tiled.repeats if tiled.dim == 1 else 1, tiled.x.requires_grad_()
    log_prob = ops.log_probs(x, torch.full((len(x), 1), x.size(1) - 1), [1])[0]
    exact = tiled.tile.double().log_softmax(1) - math.log(repeats)
    assert_within(log_prob[-len(exact) :], exact[:, -1], 1e-5 * exact[:, -1].abs())
    (dx,) = torch.autograd.grad(log_prob, x, torch.ones_like(log_prob))
    exact_dx = -exact.exp()
    exact_dx[:, -1] += 1
    assert_within(dx[-len(exact) :, -exact.size(1) :], exact_dx, accuracy.ulp(exact_dx, DTYPE))
    assert ops.amax(dx[:, :-1], [1]).max() < 0  # no other class was taken for the target


def test_selection(device):
    x = Tiled("one row").x.view(1, -1)
    x[0, [5, SPIKE]] = 64
    assert ops.topk(x, 2)[1].tolist() == [[5, SPIKE]]
    x[0, 5] = 0
    rows, seeds = x.view(33 * 2**10, -1), torch.zeros(33 * 2**10).long()
    assert ops.sample(rows, seeds, top_k=1)[SPIKE >> 16] == SPIKE % 2**16


@pytest.mark.parametrize(
    ("tiling", "channel_dim", "groups"),
    [("one row", 2, 1), ("rows", 1, 32), ("long columns", 2, 8), ("wide columns", 1, 3)],
    ids=["one channel", "many samples", "channels last", "planar"],
)
def test_group_norm(tiling, channel_dim, groups, device):
    tiled = Tiled(tiling)
    weight, bias = torch.rand(2, tiled.tile.size(channel_dim)) + 0.5

    def normalize_with(op):
        def normalize(x, weight, bias):
            y = op(x.transpose(1, channel_dim), groups, weight, bias, 1e-5, "silu")[0]
            return y.transpose(1, channel_dim)

        return normalize

    exact, exact_dx, *exact_sums = with_gradients(
        normalize_with(reference.group_norm), [tiled.tile.double(), weight, bias], tiled.grad_tile
    )
    y, dx, *sums = with_gradients(
        normalize_with(ops.group_norm), [tiled.x, weight, bias], tiled.grad
    )
    bound = accuracy.ulp(exact, DTYPE) + 1e-5
    tiled.assert_repeats(y, exact, bound)
    tiled.assert_gradient_repeats(dx, exact_dx)
    for ours, exact_sum in zip(sums, exact_sums, strict=True):
        assert_within(ours / tiled.repeats, exact_sum.double(), 1e-5 * exact_sum.abs().max())

    del y, dx
    ops.group_norm_(tiled.x.transpose(1, channel_dim), groups, weight, bias, 1e-5, "silu")
    tiled.assert_repeats(tiled.x, exact, bound)


@pytest.fixture
def spike(device):
    """Unlike a tiling, this shows whether a reduction reads to the end."""
    x = torch.zeros(LENGTH, dtype=DTYPE)
    x[SPIKE] = 64
    return x


def test_a_lone_value_near_the_end_counts(spike):
    for normalize in (ops.softmax, ops.l2_normalize):
        assert normalize(spike, [0])[SPIKE - 1 : SPIKE + 2].round().tolist() == [0, 1, 0]
    _, variance = ops.group_norm_(spike.view(1, 2, -1), 1, eps=0.0)
    assert variance.item() == pytest.approx(64**2 / LENGTH, rel=1e-5)
    assert spike[SPIKE].item() == pytest.approx(LENGTH**0.5, rel=2**-7)


def test_extrema(spike):
    spike[SPIKE + 1], spike[-1] = -3, 64
    assert [t.item() for t in ops.reduce_minmax(spike)] == [-3, SPIKE + 1, 64, SPIKE]
    assert [t.item() for t in ops.aminmax(spike)] == [-3, 64]
    for width in (33, 64, 4096, 2**26):
        row, column = divmod(SPIKE, width)
        assert ops.reduce_max(spike.view(-1, width), [0])[1][column] == row
        assert ops.reduce_max(spike.view(-1, width), [1])[1][row] == column


@pytest.mark.parametrize(
    ("reduce", "shares"),
    [(lambda x: ops.reduce_max(x)[0], [1, 0]), (ops.amax, [0.5, 0.5])],
    ids=["to the index", "among ties"],
)
def test_extrema_backward(spike, reduce, shares):
    spike[-1] = 64
    _, dx = with_gradients(reduce, [spike], torch.ones(()))
    assert [dx[SPIKE].item(), dx[-1].item()] == shares
    dx[SPIKE] = dx[-1] = 0
    assert not dx.view(torch.int64).count_nonzero()


def test_truncated_normal(device):
    stream = *random.key_counter((1, 2), device), 1, DTYPE
    values = ops.stateless_truncated_normal([LENGTH], *stream)
    for offset in (*range(0, LENGTH - 9999, 2**25 + 1), 2**31 - 5000, LENGTH - 9999):
        alone = ops.stateless_truncated_normal([9999], *stream, offset=offset)
        assert_same_bits(values[offset : offset + 9999], alone)
