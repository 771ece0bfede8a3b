"""``loss=True``: the model's own ``forward`` runs on a view whose head defers the logits."""

import functools
import inspect
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_normops._constants import is_exporting
from torch_normops._fallback import KERNEL_DEVICES, note_fallback
from torch_normops._patch import blocks, dataflow, observers
from torch_normops._patch.language import library, loss
from torch_normops._patch.language.deferred import DeferredLogits
from torch_normops._patch.switch import Switch, is_ours, switch_of


def name_in(model: Any) -> str | None:
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # as in some models that are made of others
        return None
    return next((name for name, child in model.named_children() if child is head), None)


def for_class(cls: type[nn.Module]) -> blocks.Block | None:
    return blocks.for_class(cls, _deferring)


def obstacle(head: Any) -> str | None:
    """What would be lost if only the head's weight and bias were read."""
    if type(head).forward is not nn.Linear.forward or not observers.has_its_own_forward(nn.Linear):
        return "a head that is no plain nn.Linear"
    if observers.is_watched(head) or observers.are_all_modules_watched():
        return "a head with hooks"
    weight = head._parameters.get("weight")
    is_plain = is_exporting() or type(weight) in (Tensor, nn.Parameter)
    if not is_plain or F.linear is not torch._C._nn.linear:
        return "a head whose weight is sharded, quantized or computed"
    if weight.device.type not in KERNEL_DEVICES:
        return f"a head on device {weight.device.type}"
    return None


@functools.cache
def _deferring(forward: Any) -> blocks.Forward | None:
    return blocks.redecorated(forward, _on_a_view) if library.is_own_forward(forward) else None


def _on_a_view(function: FunctionType) -> blocks.Forward | None:
    names = list(inspect.signature(function).parameters)[1:]
    if "labels" not in names or dataflow.read(function.__code__) is None:
        return None
    place = names.index("labels")

    @functools.wraps(function)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels, switch = args[place] if place < len(args) else kwargs.get("labels"), switch_of(self)
        if labels is None or switch is None:
            return function(self, *args, **kwargs)
        name = switch.journal.decide(_head_to_defer, self, switch)
        if name is None:
            return function(self, *args, **kwargs)
        return _without_logits(function(_View(self, name), *args, **kwargs))

    return forward


def _head_to_defer(model: nn.Module, switch: Switch) -> str | None:
    name = switch.language.head
    if name is None or not model.training:
        return None
    reason = obstacle(model._modules[name])
    if not is_ours(model.__dict__.get(loss.ATTRIBUTE)):
        reason = "a loss that has been replaced"
    if reason is not None:
        note_fallback("loss=True", reason)
    return name if reason is None else None


def _without_logits(output: Any) -> Any:
    """Unless they had to be built. None keeps their place, and the others' positions."""
    if isinstance(output, tuple):
        return tuple(v.built if isinstance(v, DeferredLogits) else v for v in output)
    for key in [key for key, value in output.items() if isinstance(value, DeferredLogits)]:
        output[key] = output[key].built
    return output


class _View:
    def __init__(self, model: nn.Module, name: str) -> None:
        self._normops_model = model
        setattr(self, name, DeferringHead(model._modules[name]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._normops_model, name)


class DeferringHead:
    def __init__(self, head: Any) -> None:
        self._normops_head = head

    def __call__(self, input: Tensor) -> DeferredLogits:
        return DeferredLogits(self._normops_head, input)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._normops_head, name)
