"""What the drop-ins do for tracers that cannot take an operator as it is."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Proxy

from torch_normops._library import ops
from torch_normops._onnx import NATIVE_FORMS, is_exporting_to_onnx

Function = TypeVar("Function", bound=Callable[..., Any])


def call_operator(name: str, *args: Any, **kwargs: Any) -> Any:
    """ONNX has no way to say our operators, so its exporters get PyTorch's ops."""
    if is_exporting_to_onnx():
        return NATIVE_FORMS[name](*args, **kwargs)
    return getattr(ops, name).default(*args, **kwargs)


def is_traced_for_any_rank() -> bool:
    """What ``torch.jit.trace`` records can be run on other ranks, unless it is bound for ONNX."""
    return torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export()  # type: ignore[attr-defined, no-untyped-call]


def has_proxy(*arguments: object) -> bool:
    return any(isinstance(argument, Proxy) for argument in arguments)


def as_leaf(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``torch.fx.symbolic_trace`` knows no dtypes or ranks, so it records the drop-in itself."""
    tracer = next(a.tracer for a in (*args, *kwargs.values()) if isinstance(a, Proxy))
    return tracer.create_proxy("call_function", function, args, kwargs)


def scripted_as(substitute: Callable[..., Any]) -> Callable[[Function], Function]:
    """Has ``torch.jit.script`` compile ``substitute`` in place of the decorated function."""

    def decorate(function: Function) -> Function:
        function.__prepare_scriptable__ = lambda: substitute  # type: ignore[attr-defined]
        return function

    return decorate
