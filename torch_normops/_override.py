"""Reroutes PyTorch's own functions and methods to the drop-ins."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_normops._constants import constant_when_compiled
from torch_normops._fallback import allow_fallback
from torch_normops._stock_calls import DROP_INS, Function


@contextmanager
def override() -> Iterator[None]:
    """Makes ``F.normalize(x)``, ``x.argmax(1)``, ``torch.softmax(x, -1)`` and so on run ours.

    It applies to the current thread, can be nested, and also serves as a decorator. While it is
    active, every call into torch takes a microsecond or two longer.

    >>> with torch_normops.override():
    ...     torch.nn.functional.normalize(torch.tensor([[3e19, 4e19]]))
    tensor([[0.6000, 0.8000]])
    """
    with _Rerouting():
        yield


class _Rerouting(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in DROP_INS:
            name, drop_in = DROP_INS[func]
            if reason := _why_stock(types, args, kwargs or {}):
                allow_fallback(name, reason)
            else:
                func = drop_in
        return func(*args, **(kwargs or {}))


def _why_stock(types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    if any(cls is not Tensor for cls in types):
        return "a tensor subclass with its own __torch_function__"
    if not args and "input" not in kwargs:
        return "NumPy's names for the input"
    # Activation checkpointing repeats the forward pass during backward, where no mode is active.
    # It would then hand the tensors that PyTorch's op saves to the gradient formula of ours.
    if _has_saved_tensor_hooks():
        return "calls under saved-tensor hooks, such as activation checkpointing's"
    return None


@constant_when_compiled
def _has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # also in tracing
