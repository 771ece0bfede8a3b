"""Calls, placements and probes for the checks that run on every rank."""

import itertools

import torch
from support import ops
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_normops import functional

# Uneven on every mesh; with three ranks, the last has no sample at all.
SHAPE = (2, 24, 5)
# Each call, and the dims that may be sharded without communication.
CALLS = [
    (lambda x, w, b: ops.group_norm(x, 12, w, b, 1e-5, "silu"), {0, 1}),
    (lambda x, w, b: functional.group_norm(x, 1, None, b), {0}),
    (lambda x, w, b: ops.softmax(x, [-1]), {0, 1}),
    (lambda x, w, b: functional.softmax(x, 1), {0, 2}),
    (lambda x, w, b: ops.log_softmax(x, [0, 1]), {2}),
    (lambda x, w, b: ops.l2_normalize(x, [-1, 0], 0.1), {1}),
    (lambda x, w, b: ops.l2_normalize(x), set()),
    (lambda x, w, b: functional.log_softmax(x, (0, 2)), {1}),
    (lambda x, w, b: functional.layer_norm(x, w.shape, w, b, dim=1), {0, 2}),
    (lambda x, w, b: ops.add_rms_norm(x, x.cos(), [1], w, None, 0.1, "silu", 1.0), {0, 2}),
    (lambda x, w, b: functional.instance_norm(x, weight=w), {0, 1}),
    (lambda x, w, b: ops.add_layer_norm(x, x.cos(), [1, 2], None, None, 0.1, "gelu"), {0}),
    (lambda x, w, b: functional.var_mean(x, (1, 2)), {0}),
    (lambda x, w, b: ops.std_mean(x, [0, 1], 0.5, True), {2}),
    (lambda x, w, b: ops.reduce_max(x, [1]), {0, 2}),
    (lambda x, w, b: ops.reduce_min(x, [2, 0], True), {1}),
    (lambda x, w, b: ops.reduce_minmax(x, [0]), {1, 2}),
    (lambda x, w, b: ops.amax(x, [1]), {0, 2}),
    (lambda x, w, b: ops.amin(x, [-1], True), {0, 1}),
    (lambda x, w, b: ops.aminmax(x, [0, 1]), {2}),
    (lambda x, w, b: (functional.max(x), functional.min(x)), set()),
    (lambda x, w, b: (functional.normalize(x, dim=2), functional.argmax(x, 2)), {0, 1}),
]


def collectives(counts):
    return [name for name in counts if "c10d" in name or name.startswith("gloo:")]


def layouts(mesh, rank):
    choices = [Replicate(), *map(Shard, range(rank))]
    return itertools.combinations_with_replacement(choices, mesh.ndim)


def strided(mesh, dim):
    """As FSDP2 shards a dim that tensor parallelism has sharded first, if the mesh has two dims."""
    return [_StridedShard(dim, split_factor=2), Shard(dim)][-mesh.ndim :]


def spread(tensor, mesh, placements=None):
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def whole(results):
    return [result.full_tensor() for result in tree_leaves(results)]


def with_gradients(call, *arguments):
    arguments = [argument.requires_grad_() for argument in arguments]
    results = tree_leaves(call(*arguments))
    outputs = [result for result in results if result.requires_grad]
    grads = torch.autograd.grad(
        outputs, arguments, [output.detach().cos() for output in outputs], allow_unused=True
    )
    return results + [grad for grad in grads if grad is not None]


def operands(shape=SHAPE):
    # Rounded, so that there are ties, also between shards.
    return [torch.randn(size).double().round(decimals=1) for size in (shape, shape[1], shape[1])]


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank hands to collectives."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that this sees what it does with its shards
        is_collective = "c10d" in func.namespace or func.namespace == "_dtensor"
        if is_collective and not func.__name__.startswith(("wait", "_wrap")):
            self.bytes += sum(a.nbytes for a in tree_leaves(args) if isinstance(a, torch.Tensor))
        return func(*args, **(kwargs or {}))
