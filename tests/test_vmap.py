"""vmap of every operator against a loop, for every choice of batched arguments."""

import itertools

import pytest
import torch
from calls import ALL_CALLS, PAIRS, caller
from support import channels_last, ops
from torch.utils._pytree import tree_leaves, tree_map

from torch_normops import functional, random

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def variations(tensor, size):
    """Members of a batch, along a new last dim. Each has the signs of `tensor`."""
    if tensor.is_floating_point():
        return tensor.detach().unsqueeze(-1) * (torch.rand(*tensor.shape, size) + 1).to(
            tensor.dtype
        )
    return tensor.unsqueeze(-1) + torch.arange(size)


def batchings(arguments, size):
    """With each tensor batched alone, and then all of them."""
    positions = [i for i, a in enumerate(arguments) if isinstance(a, torch.Tensor)]
    for chosen in dict.fromkeys([*itertools.combinations(positions, 1), tuple(positions)]):
        batched = [variations(a, size) if i in chosen else a for i, a in enumerate(arguments)]
        yield batched, [-1 if i in chosen else None for i in range(len(arguments))]


def looped(op, arguments, in_dims, size):
    results = [
        op(*(a if d is None else a.select(d, i) for a, d in zip(arguments, in_dims, strict=True)))
        for i in range(size)
    ]
    return tree_map(lambda *members: torch.stack(members), *results)


def without_nones(op):
    """vmap returns tensors alone."""
    return lambda *arguments: [r for r in tree_leaves(op(*arguments)) if r is not None]


OUT_OF_PLACE = [call for call in ALL_CALLS if not call[0].endswith("_")]


@pytest.mark.parametrize(("name", "make_arguments"), OUT_OF_PLACE)
@torch.no_grad()
def test_equals_a_loop_in_one_call(name, make_arguments):
    op = without_nones(caller(name))
    for arguments, in_dims in batchings(make_arguments(), 3):
        ours = torch.vmap(op, tuple(in_dims))(*arguments)
        torch.testing.assert_close(ours, looped(op, arguments, in_dims, 3))


@pytest.mark.parametrize(("name", "make_arguments"), OUT_OF_PLACE)
@torch.no_grad()
def test_empty_batch(name, make_arguments):
    op, single = without_nones(caller(name)), make_arguments()
    for arguments, in_dims in batchings(single, 0):
        shapes = tree_map(
            lambda result: list(result.shape), torch.vmap(op, tuple(in_dims))(*arguments)
        )
        assert shapes == tree_map(lambda result: [0, *result.shape], op(*single))


def test_every_operator_has_a_rule():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert all(has_kernel(f"normops::{name}", "FuncTorchBatched") for name, _ in ALL_CALLS)


@pytest.mark.parametrize("make_pair", PAIRS)
def test_fused_backward_over_a_batch_of_gradients(make_pair):
    x, *pair = make_pair()
    with torch.no_grad():
        ours, exact = (torch.func.jacrev(f)(x) for f in pair)
    torch.testing.assert_close(ours, exact, rtol=1e-10, atol=1e-12)


def test_per_sample_gradients_of_an_ensemble():
    def loss(weight, bias, x):
        return functional.group_norm(x, 2, weight, bias, activation="silu").square().sum()

    gradients = torch.func.grad(loss, (0, 1))
    per_sample = torch.vmap(gradients, (None, None, 0))
    weights, bias, samples = torch.randn(2, 4), torch.randn(4), torch.randn(3, 1, 4, 5, 5)
    ours = torch.vmap(per_sample, (0, None, None))(weights, bias, samples)
    expected = [looped(gradients, (w, bias, samples), (None, None, 0), 3) for w in weights]
    torch.testing.assert_close(ours, tree_map(lambda *t: torch.stack(t), *expected))


def test_channels_last_drop_in():
    x = channels_last(torch.randn(6, 4, 5, 5)).unflatten(0, (3, 2))
    y = torch.vmap(lambda member: functional.group_norm(member, 2))(x)
    expected = functional.group_norm(x.flatten(0, 1), 2).view_as(x)
    torch.testing.assert_close(y, expected, check_stride=True)


def test_in_place():
    for (x, *rest), in_dims in batchings([torch.randn(2, 4, 3), 2, torch.randn(4)], 3):
        in_place = torch.vmap(ops.group_norm_, tuple(in_dims))
        if in_dims[0] is None:
            with pytest.raises(RuntimeError, match="input must be batched if weight or bias is"):
                in_place(x, *rest)
            continue
        expected = looped(ops.group_norm, [x, *rest], in_dims, 3)
        statistics = in_place(x, *rest)
        torch.testing.assert_close((x.movedim(-1, 0), *statistics), expected)


def test_batched_random_keys(dtype, device):
    def draw(key, counter):
        return random.truncated_normal([3, 7], key=key, counter=counter, std=0.5, dtype=dtype)

    keys, counters = torch.randint(2**62, (3, 1)), torch.randint(2**62, (2, 2))
    ours = torch.vmap(torch.vmap(draw, (None, 0)), (0, None))(keys, counters)
    assert torch.equal(ours, torch.stack([looped(draw, (k, counters), (None, 0), 2) for k in keys]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.amax(x, [-3]),
        lambda x: ops.l2_normalize(x, []),
        lambda x: ops.softmax(x, [-2]),
        lambda x: ops.group_norm(x, 3, x[0]),
    ],
)
def test_mistakes_read_as_without_vmap(call):
    x = torch.randn(3, 2, 4)
    with pytest.raises((RuntimeError, IndexError)) as alone:
        call(x[0])
    with pytest.raises(alone.type) as batched:
        torch.vmap(call)(x)
    assert str(batched.value) == str(alone.value)
