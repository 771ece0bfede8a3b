"""Importing this module has PyTorch's ONNX exporters use each operator's ``onnx`` form."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode

from torch_normops._constants import is_exporting
from torch_normops._ops import OPERATORS

NATIVE_FORMS = {name: operator.onnx for name, operator in OPERATORS.items() if operator.onnx}


def is_exporting_to_onnx() -> bool:
    """Asks in an order that spares other programs the import of ``torch.onnx``."""
    is_traced = is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_traced and torch.onnx.is_in_onnx_export()


def _functionalize(
    native_form: Callable[..., Any],
    mode: FunctionalTensorMode,
    op: OpOverload,
    types: Sequence[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The exporter functionalizes every program, also one that was exported beforehand."""
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return native_form(*args, **kwargs)


for _name, _form in NATIVE_FORMS.items():
    torch.library.register_torch_dispatch(
        OPERATORS[_name].op, FunctionalTensorMode, partial(_functionalize, _form)
    )
