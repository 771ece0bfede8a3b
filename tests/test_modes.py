"""Autocast, inference mode, the meta device, checkpointing, hooks and deterministic mode."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from networks import Everything, images, values_and_gradients
from support import ops
from torch._subclasses import FakeTensorMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_normops import _fallback, functional

assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


@contextmanager
def autocast(device):
    """torch.autocast("cuda") turns itself off where there is no GPU."""
    torch.set_autocast_enabled(device, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_autocast_gives_pytorchs_dtypes(where, dtype, monkeypatch):
    def dtypes(nn_functions, functions):
        x, weight, last = (
            torch.empty(size, dtype=dtype, device=where) for size in [(2, 4, 3), 4, 3]
        )
        results = [
            nn_functions.group_norm(x, 2, weight, weight),
            nn_functions.layer_norm(x, (3,), last, last),
            nn_functions.rms_norm(x, (3,), last),
            nn_functions.instance_norm(x, weight=weight),
            nn_functions.softmax(x, 1),
            nn_functions.log_softmax(x, -1),
            nn_functions.softmax(x, 1, dtype=torch.bfloat16),
            nn_functions.normalize(x),
            functions.max(x),
            functions.min(x, 1),
            functions.amax(x, 1),
            functions.aminmax(x),
        ]
        return [result.dtype for result in tree_leaves(results)]

    monkeypatch.setattr(_fallback, "KERNEL_DEVICES", ("cpu", "cuda"))
    with FakeTensorMode(), autocast(where):
        assert dtypes(functional, functional) == dtypes(F, torch)


def test_autocast_on_real_tensors(device):
    model, x = Everything(), images().bfloat16()
    with torch.autocast(device, torch.bfloat16):
        ours = values_and_gradients(model, x)
    if device == "cuda":  # a 16-bit input is summed in another order than its float32 copy
        torch.testing.assert_close(ours[0], model(x.float()))
    else:
        assert_identical(ours[0], model(x))
    assert [grad.dtype for grad in ours[1]] == [torch.bfloat16, torch.float32, torch.float32]


def test_inference_mode(device):
    model, x = Everything(), images()
    with torch.inference_mode():
        made_inside = x.clone()
        results = model(made_inside)
    assert all(result.is_inference() for result in results)
    assert_identical(results, model(x))
    assert_identical(functional.softmax(made_inside, 1), functional.softmax(x, 1))


def test_meta_device():
    def layouts():
        results = values_and_gradients(Everything(), images())
        return [(t.shape, t.dtype, t.stride()) for t in tree_leaves(results)]

    with torch.device("meta"):
        on_meta = layouts()
    assert on_meta == layouts()


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(
            checkpoint.create_selective_checkpoint_contexts, [ops.group_norm.default]
        ),
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_activation_checkpointing(kind):
    model, x = Everything(), images().requires_grad_()
    expected = values_and_gradients(model, x)[1]
    results = checkpoint.checkpoint(model, x, **CHECKPOINTS[kind])
    sum(result.sin().sum() for result in results if result.is_floating_point()).backward()
    assert_identical((x.grad, *(p.grad for p in model.parameters())), expected)


@pytest.mark.parametrize("order", [1, -1], ids=["ours first", "stock first"])
def test_a_checkpoint_never_takes_one_group_norms_statistics_for_the_others(order):
    norms = iter([functional.group_norm, F.group_norm][::order])
    x = images().requires_grad_()
    y = checkpoint.checkpoint(lambda x: next(norms)(x, 2), x, use_reentrant=False)
    with pytest.raises(checkpoint.CheckpointError):
        y.sum().backward()


def test_saved_tensor_hooks_see_all_that_is_saved():
    model, x, saved = Everything(), images(), []

    def pack(tensor):
        saved.append(tensor.shape)
        return tensor.tolist(), tensor.dtype

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda p: torch.tensor(p[0], dtype=p[1])):
        model.norm(x)
        # The statistics, the parameters and the input: nothing for the activation.
        assert saved == [(3, 2), (3, 2), (4,), (4,), x.shape]
        ours = values_and_gradients(model, x)
    torch.testing.assert_close(ours, values_and_gradients(model, x))


def test_deterministic_algorithms(device):
    model, x = Everything(), images()
    expected = values_and_gradients(model, x)
    torch.use_deterministic_algorithms(True)
    try:
        assert_identical(values_and_gradients(model, x), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_dispatch_modes_see_the_operators():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, x = [], images()
    with Log():
        functional.softmax(x, 1)
    assert seen == [ops.softmax.default]
