"""Tells Dynamo how to treat a function, without importing Dynamo, which takes a second."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiled(function: Function) -> Function:
    """All that ``torch.compiler.assume_constant_result`` does, besides importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled_alone(function: Function) -> Function:
    """Dynamo still traces it into a caller. Called by code that runs eagerly, it runs eagerly."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


@constant_when_compiled  # the Dynamo of torch 2.11 would always say yes
def is_exporting() -> bool:
    return torch.compiler.is_exporting()
