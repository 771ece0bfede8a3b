"""What each rank runs for test_distributed.py. All ranks start from the same random seed."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from calls import ALL_CALLS, caller
from sharding import CALLS, collectives, layouts, operands, spread, strided, whole, with_gradients
from support import largest_allocation, ops
from switching import calls, ours, small_network
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCachePickler
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Shard,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_normops
from torch_normops._linear.autograd import settled
from torch_normops._linear.operators import gradients_in
from torch_normops.random import key_counter, truncated_normal, truncated_normal_

SEED = (3, 4)


def operators_and_gradients(mesh):
    x, weight, bias = operands()
    for index, (call, free_dims) in enumerate(CALLS):
        expected = with_gradients(call, x, weight, bias)
        for placements in layouts(mesh, x.dim()):
            arguments = spread(x, mesh, placements), spread(weight, mesh), spread(bias, mesh)
            with calls() as counts:
                results = with_gradients(call, *arguments)
            case = f"call {index} on {placements}"
            assert_close(whole(results), expected, msg=lambda text, case=case: f"{case}: {text}")
            is_free = {p.dim for p in placements if p.is_shard()} <= free_dims
            assert is_free != bool(collectives(counts)), case


def settled_backward(*arguments):
    """Its last six results mean something only together. In 16 bits, products round by shard."""
    widened = tree_map_only(
        torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, arguments
    )
    results = ops._linear_log_probs_backward(*widened)
    return results[:4], settled(gradients_in(results), 1, torch.float64, overwrites=False)


def every_sample_call(mesh):
    """With each tensor sharded along each of its dims in turn."""
    for name, make_arguments in ALL_CALLS:
        arguments = list(make_arguments())
        if name == "_group_norm_backward":  # split images are measured again
            arguments[3:5] = ops.group_norm(*arguments[5:7])[1:]
        tensors = {i: a.detach() for i, a in enumerate(arguments) if isinstance(a, torch.Tensor)}
        call = caller(name, settled_backward if name == "_linear_log_probs_backward" else None)
        expected = call(
            *(tensors[i].clone() if i in tensors else a for i, a in enumerate(arguments))
        )
        for sharded, tensor in tensors.items():
            for placements in layouts(mesh, tensor.dim()):
                given = [
                    spread(a, mesh, placements if i == sharded else None) if i in tensors else a
                    for i, a in enumerate(arguments)
                ]
                case = f"{name}, argument {sharded} on {placements}"
                results = whole(call(*given))
                assert_close(results, tree_leaves(expected), msg=lambda t, c=case: f"{c}: {t}")


def partial_and_strided_input(mesh):
    x, weight, bias = operands()
    share = x / mesh.size() + (mesh.get_rank() - (mesh.size() - 1) / 2)
    partial = DTensor.from_local(share, mesh, [Partial()] * mesh.ndim)
    for call, _ in CALLS[:7]:
        for input in (partial, spread(x, mesh, strided(mesh, 1))):
            results = call(input, spread(weight, mesh, [Shard(0)] * mesh.ndim), spread(bias, mesh))
            assert_close(whole(results), tree_leaves(call(x, weight, bias)))
    with pytest.raises(RuntimeError, match="input must not be Partial"):
        ops.group_norm_(partial, 2)


def in_place_group_norm(mesh):
    x, weight, _ = operands()
    for placements in layouts(mesh, x.dim()):
        input = spread(x, mesh, placements)
        with calls() as counts:
            statistics = ops.group_norm_(input, 12, spread(weight, mesh))
        assert input.placements == placements
        assert_close(whole([input, statistics]), ops.group_norm(x, 12, weight))
        assert bool(collectives(counts)) == (Shard(2) in placements)


def bad_arguments(mesh):
    x, weight, _ = operands()
    input = spread(x, mesh, [Shard(1)] * mesh.ndim)
    with pytest.raises(RuntimeError, match="divide the 24 channels"):
        ops.group_norm(input, 5)
    with pytest.raises(IndexError, match="dim must be in"):
        ops.amax(input, [3])
    with pytest.raises(RuntimeError, match="weight must be a DTensor"):
        ops.group_norm(input, 12, weight)
    other_mesh = DeviceMesh("cpu", mesh.mesh.view(1, -1))
    with pytest.raises(RuntimeError, match="weight must be on"):
        ops.group_norm(input, 12, spread(weight, other_mesh))
    with implicit_replication():
        assert_close(whole(ops.group_norm(input, 12, weight)), ops.group_norm(x, 12, weight))


def communication_under_override(mesh):
    """Each rank runs our kernels on its shard, and sends just what it would have."""
    x = spread(torch.randn(6, 4).double(), mesh, [Shard(0)])
    logits, targets = spread(torch.randn(3, 8).double(), mesh, [Shard(1)]), torch.tensor([1, 7, 4])

    def traffic(call, input):
        with CommDebugMode() as mode, loss_parallel() if input is logits else nullcontext():
            results = with_gradients(call, input)
        return whole(results), [result.placements for result in results], mode.get_comm_counts()

    for call, input, kernel in [
        (lambda x: x.amax(0), x, "amax"),
        (lambda x: x.max(), x, "_max"),
        (lambda x: x.softmax(1), x, "softmax"),
        (lambda x: F.normalize(x, dim=0), x, None),
        (lambda x: F.cross_entropy(x, targets), logits, "amax"),
        (lambda x: F.nll_loss(x.log_softmax(1), targets), logits, "amax"),
    ]:
        expected, *sent = traffic(call, input)
        with calls() as counts, torch_normops.override():
            results, *also_sent = traffic(call, input)
        assert_close(results, expected)
        assert also_sent == sent
        assert kernel is None or kernel in ours(counts)


def seeded_fill(mesh):
    pending = [[Partial(op), Shard(1)][: mesh.ndim] for op in ("sum", "max")]
    for shape in [(2, 7), (13, 5, 3), (701, 1001), (2, 600_001)]:
        expected = truncated_normal(shape, SEED, 1.0, 0.5, dtype=torch.bfloat16)
        for placements in [*layouts(mesh, len(shape)), strided(mesh, 0), *pending]:
            tensor = torch.nn.Parameter(spread(torch.ones_like(expected), mesh, placements))
            with calls() as counts:
                truncated_normal_(tensor, 1.0, 0.5, seed=SEED)
            assert not collectives(counts)
            assert torch.equal(tensor.full_tensor(), expected), (shape, placements)
    empty = torch.distributed.tensor.empty(
        4, 0, device_mesh=mesh, placements=[Shard(0)] * mesh.ndim
    )
    assert truncated_normal_(empty, seed=SEED) is empty
    freed = spread(torch.ones(12, 4), mesh, [Shard(0)] * mesh.ndim)  # no shard is empty
    freed.to_local().untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="Was it freed"):
        truncated_normal_(freed, seed=SEED)
    key, counter = (spread(words, mesh) for words in key_counter(SEED))
    values = ops.stateless_truncated_normal([9], key, counter)
    assert torch.equal(values.full_tensor(), truncated_normal([9], SEED))


def unseeded_fill(mesh):
    expected = truncated_normal_(torch.empty(7, 5), generator=torch.Generator().manual_seed(0))
    for placements in layouts(mesh, 2):
        torch.manual_seed(dist.get_rank())
        tensor = truncated_normal_(spread(torch.empty(7, 5), mesh, placements))
        assert torch.equal(tensor.to_local(), spread(expected, mesh, placements).to_local())
        assert truncated_normal_(tensor.to("meta")).is_meta


def memory_of_a_fill(mesh):
    for dim in (0, 1):
        tensor = torch.distributed.tensor.empty(
            4096, 4096, device_mesh=mesh, placements=[Shard(dim)] * mesh.ndim
        )
        largest = largest_allocation(lambda tensor=tensor: truncated_normal_(tensor, seed=SEED))
        assert largest <= tensor.to_local().nbytes / 16


def ranks_outside_the_mesh(mesh):
    part = DeviceMesh("cpu", list(range(1, mesh.size())))
    tensor = truncated_normal_(spread(torch.empty(5, 3), part, [Shard(0)]), seed=SEED)
    result = ops.softmax(tensor, [0])
    assert result.shape == (5, 3)
    if dist.get_rank() > 0:
        assert_close(result.full_tensor(), truncated_normal([5, 3], SEED).softmax(0))
        truncated_normal_(tensor)  # would hang if it waited for rank 0


def compiled_operators(mesh):
    x, weight, bias = operands()
    for call, _ in (CALLS[0], CALLS[2]):
        compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
        arguments = (
            spread(x, mesh, [Shard(1)] * mesh.ndim),
            spread(weight, mesh),
            spread(bias, mesh),
        )
        results = with_gradients(compiled, *arguments)
        assert_close(whole(results), with_gradients(call, x, weight, bias))


def compile_caches(mesh):
    """Even shards have one shape on every rank, but other offsets in their compiled graphs."""
    x, keys = spread(torch.ones(4), mesh, [Shard(0)]), [None] * mesh.size()
    graph = torch.fx.symbolic_trace(lambda x: x)
    dist.all_gather_object(keys, AOTAutogradCachePickler(graph).get_hash(x))
    assert len(set(keys)) == mesh.size()


def losses_of(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    data = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(5):
        x = torch.randn(2, 3, 4, 4, generator=data, dtype=torch.float64)
        optimizer.zero_grad()
        losses.append(torch.nn.functional.nll_loss(model(x), x.argmax(1)))
        losses[-1].backward()
        optimizer.step()
    return losses


def assert_trains_as_stock(wrap, fused_norms):
    original = small_network().double()
    stock = wrap(copy.deepcopy(original))
    expected = losses_of(stock)
    early = copy.deepcopy(original)
    torch_normops.patch(early)
    for model in (wrap(early), wrap(original)):
        assert len(torch_normops.patch(model).fused) == fused_norms
        with calls() as counts:
            assert_close(losses_of(model), expected, rtol=1e-12, atol=0)
        assert ours(counts)["_group_norm_backward"] == 3 * len(expected)
        assert counts["aten::silu"] + counts["aten::gelu"] == (2 - fused_norms) * len(expected)
        torch_normops.unpatch(model)
        with calls() as counts:
            assert all(map(math.isfinite, torch.stack(losses_of(model)).tolist()))
        assert not ours(counts)


def ddp(mesh):
    assert_trains_as_stock(torch.nn.parallel.DistributedDataParallel, fused_norms=2)


def fsdp2(mesh):
    def shard(*names):
        def wrap(model):
            for name in names:
                fully_shard(model.get_submodule(name), mesh=mesh)
            return model

        return wrap

    assert_trains_as_stock(shard("3", ""), fused_norms=2)
    # A norm that is a unit of its own gathers its parameters in hooks.
    assert_trains_as_stock(shard("1", ""), fused_norms=1)
