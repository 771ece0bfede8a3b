"""What each rank runs for test_distributed.py, on classes that are split between ranks."""

import math
from functools import partial
from unittest import mock

import logit_checks
import pytest
import torch
import torch.nn.functional as F
from sharding import bytes_sent, checks_split, layouts, spread, strided, whole, with_gradients
from support import DTYPES
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close

from torch_normops import functional
from torch_normops._dtensor.shards import from_first_rank
from torch_normops._linear import head


def accuracy_of_split_classes(mesh):
    """With 4 classes, the last rank has none."""
    for dtype in DTYPES:
        for classes in (4, 1001):
            x = torch.randn(8, classes, dtype=torch.float64)
            x[0], x[1] = x[0] * 20, x[1] + 0.1 / torch.finfo(dtype).eps
            x[2, :-1], x[3, 1:], x[4], x[5, -1], x[6, 0] = *[-math.inf] * 3, math.nan, math.inf
            x = x.to(dtype).repeat(4, 1)
            with checks_split(mesh, [Shard(1)]):
                logit_checks.check_both_kinds_of_log_probs(x, [1])
                logit_checks.check_log_probs(x, 1, 0.05, 30.0, total=True)
                logit_checks.check_logsumexp(x, [1])

    confident = torch.tensor([[0.0, 1.0, 30.0, 2.0]])
    loss = functional.cross_entropy(spread(confident, mesh, [Shard(1)]), torch.tensor([2]))
    exact = (confident.double() - 30).exp()[0, [0, 1, 3]].sum().log1p()
    assert_close(loss.full_tensor().double(), exact, rtol=1e-5, atol=0)


def sampling(mesh):
    x, top_p = torch.randn(5, 99), torch.rand(5)
    expected = functional.sample(x, top_p=top_p, seed=(1, 2))
    torch.manual_seed(mesh.get_rank())
    for placement in (Replicate(), Shard(0), Shard(1)):
        logits = spread(x, mesh, [placement])
        assert_close(functional.sample(logits, top_p=top_p, seed=(1, 2)).full_tensor(), expected)
        tokens = functional.sample(logits).full_tensor()
        assert torch.equal(from_first_rank(tokens.clone(), logits), tokens)


def losses_of_split_classes(mesh):
    x, weight = torch.randn(5, 8, 3).double(), torch.rand(8).double()
    target = torch.randint(8, (5, 3))
    target[0] = 1
    for options in [
        {},
        {"weight": weight, "label_smoothing": 0.2, "ignore_index": 1},
        {"reduction": "none", "label_smoothing": 0.1},
    ]:
        expected = with_gradients(partial(F.cross_entropy, target=target, **options), x)
        ours = partial(functional.cross_entropy, target=target, **options)
        for placements in [*layouts(mesh, 3), strided(mesh, 1)]:
            results = with_gradients(ours, spread(x, mesh, placements))
            assert_close(whole(results), expected)
            assert results[1].placements == tuple(placements)


def losses_in_loss_parallel(mesh):
    x, target = torch.randn(3, 7).double(), torch.tensor([6, -100, 2])
    expected = with_gradients(lambda x: F.cross_entropy(x, target), x)
    for call in [
        lambda x: functional.cross_entropy(x, target),
        lambda x: F.nll_loss(functional.log_softmax(x, 1), target),
        lambda x: functional.log_probs(x, target).log_prob.sum() / -2,
    ]:
        with loss_parallel():
            results = with_gradients(call, spread(x, mesh, [Shard(1)]))
        assert_close(whole(results), expected)


def head_operands(positions, classes, dtype=torch.float64):
    factors = [torch.randn(shape).to(dtype) for shape in ((positions, 6), (classes, 6), classes)]
    target = torch.randint(classes, (positions,))
    target[1] = -100
    return factors, target


def head_on_mesh(mesh, factors, by_position, by_class):
    return [spread(t, mesh, p) for t, p in zip(factors, (by_position, by_class, None), strict=True)]


def linear_calls(target, weight):
    def loss(x, matrix, bias, **options):
        return functional.linear_cross_entropy(x, matrix, target, linear_bias=bias, **options)

    return [
        loss,
        partial(loss, weight=weight, label_smoothing=0.1, reduction="sum"),
        partial(loss, label_smoothing=0.2, softcap=3.0, reduction="none"),
        lambda x, matrix, bias: functional.linear_log_probs(
            x, matrix, target, linear_bias=bias, temperature=0.7, entropy=True
        ),
    ]


def split_head(mesh):
    """In several chunks, whose size each rank's own number of classes would make another."""
    split, unsplit = [Shard(0)] * mesh.ndim, [Replicate()] * mesh.ndim
    choices = [
        (unsplit, split),
        (split, split),
        (split, [*unsplit[1:], Shard(0)]),
        (split, unsplit),
    ]
    for classes, scratch in [(4, 2000), (151, 12_000)]:
        factors, target = head_operands(41, classes)
        for call in linear_calls(target, torch.rand(classes).double()):
            expected = with_gradients(call, *factors)
            for by_position, by_class in choices:
                with mock.patch.object(head, "SCRATCH_BYTES", scratch):
                    results = with_gradients(
                        call, *head_on_mesh(mesh, factors, by_position, by_class)
                    )
                assert_close(whole(results), expected)
                assert [p.is_shard() for p in results[-2].placements] == [
                    p.is_shard() for p in by_class
                ]


def split_head_in_16_bits(mesh):
    """In float16, each rank takes its gradients in a unit of its own."""
    for dtype in (torch.bfloat16, torch.float16):
        factors, target = head_operands(40, 100, dtype)
        factors[1][-3:] *= 8
        for call in linear_calls(target, torch.rand(100)):
            arguments = head_on_mesh(mesh, factors, [Replicate()], [Shard(0)])
            results = whole(with_gradients(call, *arguments))
            for result, expected in zip(results, with_gradients(call, *factors), strict=True):
                allowed = 2 * torch.finfo(dtype).eps * expected.abs().max().item()
                assert_close(result, expected, rtol=0, atol=allowed)


def only_numbers_for_each_row_cross(mesh):
    """Forward and backward, in float64. The input's gradient is left as a partial sum."""
    rows = 9
    for classes in (11, 4001):
        factors, target = head_operands(rows, classes)
        logits = spread(F.linear(*factors), mesh, [Shard(1)])
        split = head_on_mesh(mesh, factors, [Replicate()], [Shard(0)])
        loss, *_, policy = linear_calls(target, None)
        for call, arguments, numbers in [
            (partial(functional.logsumexp, dim=1), [logits], rows * 2),
            (partial(functional.cross_entropy, target=target), [logits], rows * 3),
            (partial(functional.log_probs, target=target, entropy=True), [logits], rows * 4),
            (loss, split, (rows - 1) * 3),  # a head leaves out the ignored row
            (policy, split, (rows - 1) * (4 + 4)),
        ]:
            assert bytes_sent(call, *arguments) == 8 * numbers


def wrong_targets(mesh):
    """Every rank raises what the whole tensor would, and none is left waiting."""
    factors, target = head_operands(3, 4)
    logits = spread(F.linear(*factors), mesh, [Shard(1)])
    x, matrix, _ = head_on_mesh(mesh, factors, [Replicate()], [Shard(0)])
    for call in [
        partial(functional.cross_entropy, logits),
        partial(functional.linear_cross_entropy, x, matrix.requires_grad_()),
        partial(functional.linear_log_probs, x, matrix),
    ]:
        for wrong in (4, -1, -2):
            with pytest.raises(IndexError, match=rf"in \[0, 4\) .* -100, but got {wrong}"):
                call(torch.tensor([0, -100, wrong]))
        with pytest.raises(RuntimeError, match="softcap must be"):
            call(target, softcap=0.0)
        with pytest.raises(RuntimeError, match="target must"):
            call(target.int())


def compiled_losses(mesh):
    factors, target = head_operands(5, 5)
    loss, *_, policy = linear_calls(target, None)

    def call(*factors):
        plain = functional.cross_entropy(factors[1].t(), torch.arange(6) % 4, label_smoothing=0.1)
        return plain, loss(*factors), policy(*factors).entropy

    compiled = torch.compile(call, backend="aot_eager_decomp_partition", fullgraph=True)
    results = with_gradients(compiled, *head_on_mesh(mesh, factors, [Replicate()], [Shard(0)]))
    assert_close(whole(results), with_gradients(call, *factors))
