"""For an input that our backward pass needs, where stock's keeps only a copy or a result."""

from contextlib import suppress

import torch
from torch import Tensor

from torch_normops._library import direct


def snapshot(input: Tensor, *parameters: Tensor | None) -> Tensor:
    """The model may go on changing ``input`` in place, as in ``x += attention(norm(x))``."""
    is_recorded = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (input, *parameters)
    )
    # A trace must be the same with gradients and without.
    if not is_recorded or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return input
    # A leaf may be a buffer that other threads or libraries hold, and so is left as it is.
    if not torch.compiler.is_compiling() and direct.is_plain(input) and not input.is_leaf:
        with suppress(RuntimeError):  # memory that PyTorch's allocator does not own
            return torch._lazy_clone(input)  # copies only when one of the two is written to
    return input.clone()  # which Inductor leaves out
