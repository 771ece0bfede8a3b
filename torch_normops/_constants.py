"""Marks functions whose result Dynamo may take as a constant."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiled(function: Function) -> Function:
    """All that ``torch.compiler.assume_constant_result`` does, besides importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
