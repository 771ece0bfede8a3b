"""What autograd records of a call, and so keeps for the backward pass."""

import torch
from torch import Tensor


def is_recorded(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors)


def snapshot(input: Tensor, *parameters: Tensor | None) -> Tensor:
    """For an input that our backward pass needs, where stock's keeps only a copy or a result.

    The model may go on changing it in place, as in ``x += attention(norm(x))``. Copy-on-write would
    move it to other memory then, and leave a NumPy array that shares it dangling.
    """
    # A trace must be the same with gradients and without.
    if not is_recorded(input, *parameters) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return input
    return input.clone()  # which Inductor leaves out
