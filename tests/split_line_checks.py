"""What each rank runs for test_distributed.py, on lines that are split between ranks."""

import math
from functools import partial

import checks
import norm_checks
import torch
from checks import assert_same_bits
from sharding import (
    CALLS,
    bytes_sent,
    checks_split,
    on_mesh,
    operands,
    spread,
    strided,
    whole,
    with_gradients,
)
from support import DTYPES, channels_last, ops, threads
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


def only_numbers_for_each_line_cross(mesh):
    """Forward and backward. Lines of 40 times the length send not a byte more."""

    def sent(call, shape, placements):
        return bytes_sent(call, *on_mesh(mesh, placements, *operands(shape)))

    for index, (call, free_dims) in enumerate(CALLS):
        is_group_norm = index < 2
        for dim in {2} if is_group_norm else {0, 1, 2} - free_dims:
            short, long = ([n if d == dim else 12 for d in range(3)] for n in (5, 201))
            placements = [Shard(dim), Replicate()]
            assert 0 < sent(call, short, placements) == sent(call, long, placements), (index, dim)

    # Seven lines, in float64. On two dims of the mesh, the second gather passes on the first's.
    for call, numbers in [
        (lambda x, w, b: ops.softmax(x, [1]), 2 + 1),
        (lambda x, w, b: ops.log_softmax(x, [1]), 2 + 1),
        (lambda x, w, b: ops.l2_normalize(x, [1]), 3 + 4),
        (lambda x, w, b: ops.reduce_max(x, [1]), 2 + 0),
        (lambda x, w, b: ops.var_mean(x, [1]), 4 + 4),
        (lambda x, w, b: ops.layer_norm(x, [1], w, b), 4 + 6),
        (lambda x, w, b: ops.rms_norm(x, [1], w), 3 + 4),
    ]:
        assert sent(call, (7, 1001), [Replicate(), Shard(1)]) == 7 * 8 * numbers
        assert sent(call, (7, 1001), [Shard(1), Shard(1)]) == 7 * 8 * numbers * (1 + 2)


def awkward_lines(length, dtype):
    """At both ends of the range, far from zero, constant, and with one shard unlike the others."""
    info, noise = torch.finfo(dtype), torch.rand(length, dtype=torch.float64) * 2 - 1
    is_last = torch.arange(length) == length - 1
    # float64's extremes are left out, where the oracle's own squares would not hold.
    huge, tiny = min(info.max, 1e140), max(info.tiny, 1e-140)
    lines = [noise * size for size in (1, 30, huge, tiny)]
    lines += [noise + 0.1 / info.eps, noise * 0 + huge, noise * 0, noise.where(~is_last, huge)]
    return torch.stack(lines).to(dtype)


def accuracy_of_split_lines(mesh):
    """With 4 elements, the last rank has none."""
    for dtype in DTYPES:
        for length in (4, 1001):
            x, (weight, bias) = awkward_lines(length, dtype), torch.randn(2, length).to(dtype)
            masked = x[:1].repeat(5, 1)
            masked[0, :-1], masked[1, 1:], masked[2] = -math.inf, -math.inf, -math.inf
            masked[3, -1], masked[4, 0] = math.nan, math.inf
            with checks_split(mesh, [Shard(1)]):
                for name in ("softmax", "log_softmax"):
                    checks.check_softmax(name, torch.cat([x, masked]), [1])
                checks.check_l2_normalize(x, [1])
                checks.check_l2_normalize(x, [1], 2.0)
                checks.check_variance(x, [1])
                checks.check_variance(x[:3], [1], 0.0, True)
                norm_checks.check_layer_norm("layer_norm", x, [1], weight, bias)
                norm_checks.check_layer_norm("rms_norm", x, [1], weight, activation="silu")
            images, parameters = x[:, None].repeat(1, 4, 1), (weight[:4], bias[:4])
            with checks_split(mesh, [Shard(2)]):
                checks.check_group_norm(images, 2, *parameters, 1e-5, "gelu")
                checks.check_group_norm(channels_last(images), 4, eps=1e-90)
                checks.check_group_statistics_gradient(images[:2], 2, 0.1, *torch.randn(2, 2, 2))
            assert_close(
                whole(ops.var_mean(spread(masked, mesh, [Shard(1)]), [1])),
                ops.var_mean(masked, [1]),
                equal_nan=True,
            )

    # Without eps, a power of two changes nothing, right up to the ends of float64.
    x = torch.randn(3, 10, dtype=torch.float64)
    for size in (2.0**-1000, 2.0**1020):
        scaled = spread(x * size, mesh, [Shard(1)])
        for norm in (ops.layer_norm, ops.rms_norm, ops.l2_normalize):
            assert_close(*whole(norm(scaled, [1], eps=0)), norm(x, [1], eps=0), rtol=0, atol=1e-14)
        assert_close(whole(ops.std_mean(scaled, [1]))[0] / size, x.std(1), rtol=1e-14, atol=0)


def extrema_of_split_lines(mesh):
    """Ties everywhere. Over two dims, a later rank often has the first of them."""
    x = torch.randint(-1, 2, (6, 4, 8)) * torch.randn(6, 4, 8).sign()
    x[1], x[2], x[3, 1:, ::3], x[4] = math.inf, -math.inf, math.nan, x[4] * 0
    choices = [[Shard(2), Shard(1)], [Shard(1), Shard(2)], [Shard(0), Shard(2)], strided(mesh, 2)]
    for placements, dtype in zip(choices, DTYPES, strict=True):
        with checks_split(mesh, placements[-mesh.ndim :]):
            checks.check_extrema(x.to(dtype), [2, 1])
            checks.check_extrema(x.to(dtype), [2], True)
            checks.check_extrema_gradients(x.to(dtype), [1, 2])


def layout_of_split_lines(mesh):
    """A full-size result is sharded as the input is, and its shard lies in memory alike."""
    x = spread(torch.randn(2, 5, 7, 4).double(), mesh, [Shard(2)]).movedim(-1, 1)
    for call in [
        lambda x: ops.group_norm(x, 2)[0],
        lambda x: ops.layer_norm(x, [1, 3], x.new_ones(2, 4, 1, 7).cumsum(0).cumsum(3)),
        lambda x: ops.l2_normalize(x, [3]),
        lambda x: ops.log_softmax(x, [2, 3]),
        lambda x: ops.softmax(x, [3]),
    ]:
        results = with_gradients(call, x)
        assert_close(whole(results), with_gradients(call, x.detach().full_tensor()))
        for result in results:
            assert (result.placements, result.stride()) == (x.placements, x.stride())
            assert result.to_local().stride() == x.to_local().stride()
    for shape in [(0, 12, 5), (2, 12, 0), (2, 0, 5)]:
        empty = torch.ones(shape)
        for op in (partial(ops.group_norm, num_groups=2), partial(ops.var_mean, dim=[2])):
            results = whole(op(spread(empty, mesh, [Shard(2)])))
            assert_close(results, op(empty), equal_nan=True)


def bits_of_split_lines(mesh):
    """The same at any thread count, and for a sample with or without the rest of its batch."""
    x, weight = torch.randn(3, 1, 70_001), torch.randn(70_001)
    for call in [
        lambda x, w: ops.softmax(x, [2]),
        lambda x, w: ops.log_softmax(x, [2]),
        lambda x, w: ops.l2_normalize(x, [2]),
        lambda x, w: ops.std_mean(x, [2])[0],
        lambda x, w: ops.rms_norm(x, [2], w, None, 1e-5, "silu"),
        lambda x, w: ops.group_norm(x, 1, w[:1], None, 1e-5, "gelu")[0],
    ]:
        runs = []
        for count, samples in [(1, x), (3, x), (3, x[2:])]:
            with threads(count):
                runs.append(
                    whole(with_gradients(call, *on_mesh(mesh, [Shard(2)], samples, weight)))
                )
        assert_same_bits(runs[1], runs[0])
        assert_same_bits(runs[2][0], runs[0][0][2:])


def second_derivatives_of_split_lines(mesh):
    def penalty_gradient(call, x, *parameters):
        output = tree_leaves(call(x.requires_grad_(), *parameters))[0]
        (grad,) = torch.autograd.grad(output, x, output.sin(), create_graph=True)
        return torch.autograd.grad(grad, x, grad.detach())

    tensors = operands()
    for call, free_dims in CALLS:
        for dim in {1, 2} - free_dims:
            results = penalty_gradient(call, *on_mesh(mesh, [Shard(dim)], *tensors))
            assert_close(whole(results), penalty_gradient(call, *tensors))


def compiled_split_lines(mesh):
    """This backend divides the steps between the two passes as Inductor does, on each rank."""

    def call(x, weight, bias):
        y = ops.group_norm(x, 12, weight, bias, 0.1, "silu")[0]
        z = ops.log_softmax(ops.rms_norm(ops.softmax(y, [2]), [2]), [2])
        return y, ops.reduce_max(z, [1, 2]), ops.std_mean(ops.l2_normalize(x, [2]), [2])

    compiled = torch.compile(call, backend="aot_eager_decomp_partition", fullgraph=True)
    # The first two ranks hold 2 pixels each time, and 4 leave the last rank none.
    for pixels, placement in [(6, Shard(2)), (5, Shard(2)), (4, Replicate())]:
        tensors = operands((2, 24, pixels))
        results = with_gradients(compiled, *on_mesh(mesh, [Shard(2)], *tensors))
        assert_close(whole(results), with_gradients(call, *tensors))
        assert results[0].placements == (placement,)


def split_lines_through_inductor(mesh):
    """The last rank's shard is smaller than the others', and so its graph differs."""

    def call(x, weight, bias):
        y = checkpoint(ops.group_norm, x, 12, weight, bias, use_reentrant=False)[0]
        return ops.log_softmax(ops.rms_norm(y, [2]), [2])

    tensors = operands()
    compiled = torch.compile(call, fullgraph=True)
    results = with_gradients(compiled, *on_mesh(mesh, [Shard(2)], *tensors))
    assert_close(whole(results), with_gradients(call, *tensors))
