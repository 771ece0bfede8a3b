"""Calls, placements and probes for the checks that run on every rank."""

import itertools
import math
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import checks
import logit_checks
import norm_checks
import torch
from support import ops
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_normops import functional
from torch_normops._ops import OPERATORS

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
    (lambda x, w, b: functional.logsumexp(x, (1, 2)), {0}),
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
    return [r if r is None else r.full_tensor() for r in tree_leaves(results)]


def with_gradients(call, *arguments):
    arguments = [argument.requires_grad_() for argument in arguments]
    results = [result for result in tree_leaves(call(*arguments)) if result is not None]
    outputs = [result for result in results if result.requires_grad]
    grads = torch.autograd.grad(
        outputs, arguments, [output.detach().cos() for output in outputs], allow_unused=True
    )
    return results + [grad for grad in grads if grad is not None]


def operands(shape=SHAPE):
    # Rounded, so that there are ties, also between shards.
    return [torch.randn(size).double().round(decimals=1) for size in (shape, shape[1], shape[1])]


def on_mesh(mesh, placements, x, *parameters):
    return spread(x, mesh, placements), *(spread(parameter, mesh) for parameter in parameters)


@contextmanager
def checks_split(mesh, placements):
    """Makes the kernels' own checks shard each operator's input, and gather its results."""

    def call(op, input, *args, **kwargs):
        replicated = partial(DTensor.from_local, device_mesh=mesh)
        input = replicated(input).redistribute(placements=placements)
        results = op(input, *tree_map_only(torch.Tensor, replicated, args), **kwargs)
        # Torch 2.11 gathers uneven shards into a padded buffer, which the copy leaves behind.
        return tree_map_only(DTensor, lambda result: result.full_tensor().clone(), results)

    split = SimpleNamespace(**{name: partial(call, each.op) for name, each in OPERATORS.items()})
    with ExitStack() as stack:
        for module in (checks, logit_checks, norm_checks):
            stack.enter_context(mock.patch.object(module, "ops", split))
        yield


def bytes_sent(call, *arguments):
    """What this rank hands to gloo in a forward and a backward pass, also inside an operator."""
    sizes = {"double": 8, "long int": 8, "float": 4}
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        with_gradients(call, *arguments)
    return sum(
        math.prod(shape) * sizes[dtype]
        for event in profile.kineto_results.events()
        if event.name().startswith("gloo:")
        for shape, dtype in zip(event.shapes(), event.dtypes(), strict=True)
    )
