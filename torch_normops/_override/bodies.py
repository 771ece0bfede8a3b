"""Switches for those of PyTorch's functions that have no one kernel to replace."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_normops._checkpoints import has_saved_tensor_hooks
from torch_normops._constants import never_compiled_alone
from torch_normops._library import direct


class PythonFunction:
    """One of ``torch.nn.functional``. Its ``stock`` goes on doing what it did."""

    def __init__(self, name: str) -> None:
        # An application may have wrapped it. If the wrapper hides PyTorch's, both are left alone.
        self._public = inspect.unwrap(getattr(F, name), stop=_is_pytorchs)
        self.stock = _copy_of(self._public) if _is_pytorchs(self._public) else self._public

    def give_body(self, body: Callable[..., Any], switch: Callable[..., Any]) -> None:
        """Leaves it the same object, with the same parameters, which Dynamo may have cached.

        Binding its name anew would miss ``from torch.nn.functional import normalize``, and would
        break every table that has the function as a key, such as Dynamo's and those of subclasses.

        ``body`` does nothing but call ``switch``. It runs with PyTorch's globals, and so the switch
        is put among them, under a name of this package's.
        """
        public = self._public
        if not _is_pytorchs(public):
            return
        name = f"_torch_normops_{public.__name__}"
        setattr(F, name, switch)
        # TorchScript and `inspect` go on finding PyTorch's source and signature.
        public.__wrapped__, public.__signature__ = self.stock, inspect.signature(self.stock)
        # Dynamo goes by the file, in deciding how to compile the function when given it alone.
        stock = self.stock.__code__
        place = {"co_filename": stock.co_filename, "co_firstlineno": stock.co_firstlineno}
        public.__code__ = body.__code__.replace(co_names=(name,), co_name=stock.co_name, **place)
        never_compiled_alone(public)


def may_save_other_tensors() -> bool:
    """Whether a drop-in may take this call, though it saves other tensors than PyTorch does.

    Hooks may be a checkpoint's, which matches the tensors of its two passes by position alone,
    though only one of them may be overridden.
    """
    return (
        not torch.compiler.is_dynamo_compiling()
        and direct.is_overridden()
        and not (torch.is_grad_enabled() and has_saved_tensor_hooks())
    )


def _is_pytorchs(function: Any) -> bool:
    return getattr(function, "__globals__", None) is vars(F)


def _copy_of(function: Any) -> Any:
    copy = types.FunctionType(function.__code__, vars(F), None, function.__defaults__)
    copy.__annotations__ = function.__annotations__
    return copy
