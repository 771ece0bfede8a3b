"""Who else takes part in a module's call, and would miss it if our kernel ran in its place."""

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules import module as hook_tables

from torch_normops._onnx import is_exporting_to_onnx
from torch_normops._patch import library_hooks
from torch_normops._wrappers import is_defined_in

WATCHED_FUNCTIONS = "calls under a TorchFunctionMode or an ONNX export"


def has_hooks(module: nn.Module) -> bool:
    """Or a way of its own to be called. A wrapped ``forward`` does not count."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or type(module).__call__ is not nn.Module.__call__
        or type(module)._call_impl is not nn.Module._call_impl
    )


def is_watched(module: nn.Module) -> bool:
    return has_hooks(module) or library_hooks.has_wrapped_forward(module)


def are_all_modules_watched() -> bool:
    return bool(
        hook_tables._global_forward_pre_hooks
        or hook_tables._global_forward_hooks
        or hook_tables._global_backward_pre_hooks
        or hook_tables._global_backward_hooks
        # Tracers such as FX's replace it. torch.export's has no need to see each module.
        or not (is_compiling() or is_defined_in(nn.Module.__call__, nn.Module.__module__))
    )


def has_its_own_forward(cls: type[nn.Module]) -> bool:
    """False if the class's ``forward`` has been replaced."""
    return is_defined_in(cls.forward, cls.__module__)


def are_functions_watched() -> bool:
    """By an ONNX exporter, or by a ``TorchFunctionMode`` that may give them another meaning."""
    if torch._C._len_torch_function_stack() == 0:  # torch.export has modes of its own
        return torch.jit.is_tracing() and is_exporting_to_onnx()  # type: ignore[attr-defined, no-untyped-call]
    return is_exporting_to_onnx() or any(
        not type(mode).__module__.startswith(("torch.", "torch_normops."))
        for mode in torch.overrides._get_current_function_mode_stack()
    )
