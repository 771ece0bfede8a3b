"""No kernel touches a byte outside its tensors, which here border on pages that fault."""

import ctypes
import mmap

import pytest
import torch
from checks import assert_same_bits, with_gradients
from support import GEOMETRIES, SAMPLEWISE, ops

pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("side", ["start", "end"])]
# Every remainder of every vector width, along a row and across rows, and then every regime.
SHAPES = [
    *[(3, length, 1) for length in range(1, 82)],
    *[(rows, length, 1) for rows in (16, 17, 18) for length in range(1, 18)],
    *[(2, length, width) for length in (3, 30) for width in range(2, 34)],
    *[(2, 33, 17), (2, 130, 51), (2, 3, 259), (2, 9, 259)],
    *[shape for shape in GEOMETRIES if shape[0] * shape[1] * shape[2] < 40_000],
]
libc = ctypes.CDLL(None)


def beside_a_guard_page(values, side):
    page = mmap.PAGESIZE
    room = -(-values.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, page + room + page), dtype=torch.uint8)
    for guard in (memory[:page], memory[-page:]):
        assert libc.mprotect(ctypes.c_void_p(guard.data_ptr()), ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + room - values.nbytes
    return memory[start : start + values.nbytes].view(values.dtype).view(values.shape).copy_(values)


def assert_unaffected(function, tensors, side):
    guarded = [beside_a_guard_page(tensor, side) for tensor in tensors]
    assert_same_bits(function(*guarded), function(*tensors))


def test_softmax_l2_and_extrema(side, dtype):
    def results(x, grad):
        return (
            ops.softmax(x, [1]),
            ops.log_softmax(x, [1], torch.promote_types(dtype, torch.float32)),
            ops._softmax_backward(grad, x, [1], dtype),
            ops._log_softmax_backward(grad, x, [1], dtype),
            *with_gradients(SAMPLEWISE["l2_normalize"], [x], grad),
            *ops.reduce_minmax(x, [1]),
            ops.amax(x, [1]),
        )

    for shape in SHAPES:
        assert_unaffected(results, [torch.rand(shape, dtype=dtype) for _ in range(2)], side)


def test_logits_and_selection(side, dtype):
    def results(x, target, weight):
        def total(x):
            return sum(ops.log_probs(x, target, [1], 1.0, 3.0, -100, True, True, weight)[:4])

        rows = x.flatten(1)
        return (
            *with_gradients(total, [x], torch.ones_like(target)),
            *ops.topk(rows, min(3, rows.size(1))),
            ops.filter_logits(rows, [1], 0.7, 5, 0.9),
            ops.sample(rows, target[:, 0], 0, [1], 0.7, 0, 0.9),
        )

    for shape in SHAPES:
        target = torch.full((shape[0], shape[2]), 0 if side == "start" else shape[1] - 1)
        assert_unaffected(
            results, [torch.rand(shape, dtype=dtype), target, torch.rand(shape[1])], side
        )


def test_layer_norm(side, dtype):
    def results(x, grad, weight, bias):
        def normalize(x, weight, bias):
            return ops.add_layer_norm(x, grad, [1], weight, bias, 1e-5, "silu")[0]

        options = [1], weight, bias, 1e-5, "none", 0.0, 0.0, False, [True] * 3
        plain = ops._layer_norm_backward(grad, grad, x, *options)
        return *with_gradients(normalize, [x, weight, bias], grad), *plain

    for shape in SHAPES:
        sizes = shape, shape, shape[1], shape[1]
        assert_unaffected(results, [torch.rand(size, dtype=dtype) for size in sizes], side)


@pytest.mark.parametrize("channel_dim", [1, 2], ids=["planar", "last"])
def test_group_norm(side, channel_dim, dtype):
    def results(x, grad, weight, bias):
        x, grad = x.transpose(1, channel_dim), grad.transpose(1, channel_dim)
        groups = 2 - len(weight) % 2

        def normalize(x, weight, bias):
            return ops.group_norm(x, groups, weight, bias, activation="silu")[0]

        gradients = with_gradients(normalize, [x, weight, bias], grad)
        # The one result whose place can be chosen, so this checks the stores.
        return *gradients, *ops.group_norm_(x, groups, weight, bias), x

    for shape in (*SHAPES, *[(2, 202, pixels) for pixels in (2, 3, 8, 9, 16, 17, 63)]):
        sizes = shape, shape, shape[channel_dim], shape[channel_dim]
        assert_unaffected(results, [torch.rand(size, dtype=dtype) for size in sizes], side)
