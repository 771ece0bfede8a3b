"""Decides what has a kernel, and what happens to the rest."""

import threading
import warnings
from numbers import Real

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_normops._constants import constant_when_compiled
from torch_normops._library import NO_CUDA
from torch_normops._scope import End, Scope, is_within

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
KERNEL_DEVICES = ("cpu", "meta") if NO_CUDA else ("cpu", "meta", "cuda")
FALLBACK_EVENT = "normops fallback in "

# Classes whose __torch_function__ or __torch_dispatch__ can take our operators. They go by name,
# because importing some of them takes a second.
_OPEN_CLASSES = (
    "torch.Tensor",
    "torch._C.TensorBase",
    "torch.nn.parameter.Parameter",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.distributed.tensor.DTensor",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    "torch.distributed.functional_collectives.AsyncCollectiveTensor",  # its name in newer releases
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.strict_blocks: list[None] = []  # one for each that is open


_thread = _Thread()
_warned_of_cuda = False


def strict() -> Scope:
    """Makes a call that has no kernel raise ``NotImplementedError`` instead of falling back.

    It applies to the current thread or asyncio task, can be nested, and also serves as a decorator.

    >>> with torch_normops.strict():
    ...     torch_normops.functional.amax(torch.tensor([1, 2]))
    Traceback (most recent call last):
    NotImplementedError: torch_normops: amax has no kernel for dtype torch.int64, ...
    """
    return Scope(_begin_strict)


def _begin_strict() -> End:
    blocks = _thread.strict_blocks
    blocks.append(None)
    return blocks.pop


def _is_strict() -> bool:
    # Dynamo can guard on a thread's state, but not on a task's.
    return bool(_thread.strict_blocks) and (
        torch.compiler.is_dynamo_compiling() or is_within(_begin_strict)
    )


def allow_fallback(function: str, reason: str) -> None:
    """Raises under ``strict()``. ``reason`` completes "has no kernel for"."""
    if _is_strict():
        raise NotImplementedError(
            f"torch_normops: {function} has no kernel for {reason}, and strict() forbids a fallback"
        )
    note_fallback(function, reason)


def note_fallback(function: str, reason: str) -> None:
    """Leaves an event in a running profile, which is where ``count_calls`` finds it."""
    if not torch.compiler.is_compiling() and torch._C._autograd._profiler_enabled():
        # Unlike record_function, it is no operator, which a tracer would record.
        with torch._C._profiler._RecordFunctionFast(f"{FALLBACK_EVENT}{function}: {reason}"):
            pass


def device_falls_back(function: str, device: torch.device) -> bool:
    """Whether the device has no kernels. Raises instead under ``strict()``."""
    if device.type in KERNEL_DEVICES:
        return False
    allow_fallback(function, f"device {device.type}")
    if device.type == "cuda":
        warn_of_missing_cuda(stacklevel=5)
    return True


def warn_of_missing_cuda(stacklevel: int) -> None:
    """Once, and only on a build without CUDA kernels."""
    global _warned_of_cuda
    if NO_CUDA and not torch.compiler.is_compiling() and not _warned_of_cuda:
        _warned_of_cuda = True
        message = f"torch_normops has no CUDA kernels and falls back: {NO_CUDA}"
        warnings.warn(message, stacklevel=stacklevel)


def falls_back(function: str, input: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether ``input``, cast to ``dtype``, has no kernel. Raises instead under ``strict()``."""
    if not isinstance(input, Tensor):
        reason = f"an input of type {type(input).__name__}"
    elif input.is_nested or input.layout != torch.strided:
        reason = "sparse or nested tensors"
    elif type(input) is not Tensor and type(input) is not Parameter and _has_own_rules(input):
        reason = f"the tensor subclass {type(input).__name__}"
    elif input.dtype not in KERNEL_DTYPES and (dtype is None or not _is_integer(input)):
        reason = f"dtype {input.dtype}"
    elif dtype is not None and dtype not in KERNEL_DTYPES:
        reason = f"dtype {dtype}"
    else:
        return not input.is_cpu and device_falls_back(function, input.device)
    allow_fallback(function, reason)
    return True


def eps_falls_back(function: str, eps: object) -> bool:
    """Whether ``eps`` is a tensor, which only PyTorch takes. Raises instead under ``strict()``."""
    if isinstance(eps, Tensor):
        allow_fallback(function, "a tensor as eps")
        return True
    if not isinstance(eps, (float, int, torch.SymFloat, torch.SymInt, Real)):
        raise TypeError(f"{function}: eps must be a number, but got {eps!r}")
    return False


def goes_first(input: object) -> bool:
    """Whether it is a subclass that must see PyTorch's function, and may then leave it to us."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(input) not in (Tensor, Parameter)
        and isinstance(input, Tensor)
        and _has_function_rules(input)
        and not _overrides(type(input), "__torch_dispatch__")
    )


def _has_own_rules(input: Tensor) -> bool:
    """Whether it gives PyTorch's functions a meaning of its own, which it cannot have for ours."""
    return _has_function_rules(input) or _overrides(type(input), "__torch_dispatch__")


def _has_function_rules(input: Tensor) -> bool:
    """A subclass turns them off when it passes a call on."""
    return _overrides(type(input), "__torch_function__") and torch._C._is_torch_function_enabled()


@constant_when_compiled
def _overrides(subclass: type, method: str) -> bool:
    return getattr(subclass, method) is not torch._C._disabled_torch_function_impl and any(
        method in base.__dict__ and f"{base.__module__}.{base.__name__}" not in _OPEN_CLASSES
        for base in subclass.__mro__
    )


def _is_integer(input: Tensor) -> bool:
    return not (input.is_floating_point() or input.is_complex() or input.is_quantized)
