"""What autograd records of a call, and so keeps for the backward pass."""

from contextlib import suppress

import torch
from torch import Tensor

from torch_normops._library import direct


def is_recorded(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)


def snapshot(input: Tensor, *parameters: Tensor | None) -> Tensor:
    """For an input that our backward pass needs, where stock's keeps only a copy or a result.

    The model may go on changing it in place, as in ``x += attention(norm(x))``.
    """
    # A trace must be the same with gradients and without.
    if not is_recorded(input, *parameters) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return input
    return input.clone()  # which Inductor leaves out


def lazy_snapshot(logits: Tensor) -> Tensor:
    """Copies only when one of the two is written to.

    Not for a model's activations: offloading resizes their storage, which PyTorch's copy-on-write
    does not survive. Nor for a GPU's memory, which a CUDA graph may own.
    """
    is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]
    if is_eager and is_recorded(logits) and direct.is_plain(logits) and _may_move(logits):
        with suppress(RuntimeError):  # memory that PyTorch's allocator does not own
            return torch._lazy_clone(logits)
    return snapshot(logits)


def _may_move(tensor: Tensor) -> bool:
    """Copy-on-write moves a tensor that is written to. An array that shares it would dangle.

    A leaf can be shared as it is. Any other must be detached first, which the storage counts.
    """
    storage = tensor.untyped_storage()
    own_users = 2 if tensor._base is None else 3  # it, its base, and that variable
    is_shared = tensor.is_leaf or torch._C._storage_Use_Count(storage._cdata) > own_users
    return tensor.is_cpu and not is_shared
