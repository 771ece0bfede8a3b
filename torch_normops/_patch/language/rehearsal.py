"""Finds out whether a ``forward`` can do without its logits, by running it with hollow children."""

import inspect
from contextlib import suppress
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torch_normops._patch.language.deferred import DeferredLogits
from torch_normops._patch.language.head import DeferringHead

UNCLEAR = "a forward that cannot be followed from its head to its loss"


def obstacle(model: nn.Module, head_name: str) -> str | None:
    head, losses = _Head(model.get_submodule(head_name)), []
    tokens = torch.zeros(1, 2, dtype=torch.int64, device="meta")

    def loss_function(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        losses.append(logits)
        return torch.zeros((), device="meta")

    view = _Hollow(model)
    vars(view).update({head_name: DeferringHead(head), "loss_function": loss_function})
    # What follows the loss, such as a router's own, may well need real outputs.
    with suppress(Exception):
        inspect.unwrap(type(model).forward)(view, input_ids=tokens, labels=tokens)
    if head.was_called:
        return "a forward that does more with its logits than scale and cap them"
    if len(losses) != 1 or not isinstance(losses[0], DeferredLogits):
        return UNCLEAR
    return None


class _Hollow:
    """Has a module's settings, and runs none of its code or hooks."""

    def __init__(self, module: nn.Module) -> None:
        self._normops_module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._normops_module, name)
        if isinstance(value, MethodType):
            raise AttributeError(name)
        return _Hollow(value) if isinstance(value, nn.Module) else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Outputs()


class _Head(_Hollow):
    was_called = False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.was_called = True
        raise NotImplementedError


class _Outputs:
    """Those of a model's body: the hidden states, and None for the rest."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.zeros(1, 2, 1, device="meta")

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
