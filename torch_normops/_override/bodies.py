"""Switches for those of PyTorch's functions that have no one kernel to replace."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F


class PythonFunction:
    """One of ``torch.nn.functional``. Its ``stock`` goes on doing what it did."""

    def __init__(self, name: str) -> None:
        # An application may have wrapped it. If the wrapper hides PyTorch's, both are left alone.
        self._public = inspect.unwrap(getattr(F, name), stop=_is_pytorchs)
        self.stock = _copy_of(self._public) if _is_pytorchs(self._public) else self._public

    def give_body(self, body: Callable[..., Any], switch: Callable[..., Any]) -> None:
        """Leaves it the same object. ``body`` runs with PyTorch's globals, and gets ``_switch``.

        Binding its name anew would miss ``from torch.nn.functional import normalize``, and would
        break every table that has the function as a key, such as Dynamo's and those of subclasses.
        """
        public = self._public
        if _is_pytorchs(public):
            # TorchScript and `inspect` go on finding PyTorch's source and signature.
            public.__wrapped__, public.__signature__ = self.stock, inspect.signature(self.stock)
            public.__kwdefaults__ = {"_switch": switch}
            public.__code__ = body.__code__


def _is_pytorchs(function: Any) -> bool:
    return getattr(function, "__globals__", None) is vars(F)


def _copy_of(function: Any) -> Any:
    copy = types.FunctionType(function.__code__, vars(F), None, function.__defaults__)
    copy.__annotations__ = function.__annotations__
    return copy
