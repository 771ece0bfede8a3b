"""Whether an application has put a function of its own in the place of PyTorch's."""

from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_normops._constants import constant_when_compiled

# Where PyTorch's modules look up each function that we have a kernel for, on its way to ATen.
_OWNERS = {
    "group_norm": (F, torch),
    "instance_norm": (F, torch),
    "layer_norm": (F, torch),
    "rms_norm": (F, torch),
    "normalize": (F,),
    "softmax": (F, Tensor),
    "log_softmax": (F, Tensor),
    "silu": (F,),
    "gelu": (F,),
    "relu": (F, torch),
    "leaky_relu": (F,),
}


def is_wrapped(name: str) -> bool:
    """Whether ``F.<name>`` has been replaced, or the built-in function that it calls."""
    for position, owner in enumerate(_OWNERS.get(name, ())):
        function = getattr(owner, name)
        if function is not _AT_IMPORT[name][position] and not is_pytorchs(function, name):
            return True
    return False


@constant_when_compiled
def is_pytorchs(function: Any, name: str) -> bool:
    """Judged by what it is, since it may have been replaced before this package was imported."""
    is_builtin = type(function) in (BuiltinFunctionType, MethodDescriptorType)
    is_original = is_builtin or is_defined_in(function, F.__name__)
    return is_original and function.__name__.removeprefix("special_") == name


@constant_when_compiled
def is_defined_in(function: Any, module_name: str) -> bool:
    """``functools.wraps`` copies a function's name and module, but not its globals."""
    return type(function) is FunctionType and function.__globals__.get("__name__") == module_name


# Only to spare each call the time of `is_pytorchs`.
_AT_IMPORT = {
    name: [f if is_pytorchs(f := getattr(owner, name), name) else None for owner in owners]
    for name, owners in _OWNERS.items()
}
