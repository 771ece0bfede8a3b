"""The ``loss_function`` of a causal model, without a float32 copy of the logits."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.nn import Module

from torch_normops import functional
from torch_normops._fallback import note_fallback
from torch_normops._patch import observers
from torch_normops._patch.language import library
from torch_normops._patch.language.deferred import DeferredLogits
from torch_normops._patch.switch import Switch
from torch_normops._recording import lazy_snapshot

ATTRIBUTE = "_loss_function"  # where the model's `loss_function` property looks first


def obstacle(model: Module) -> str | None:
    forwards = (vars(cls).get("forward") for cls in type(model).__mro__)
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in forwards if f is not None)
    if not any(code is not None and "loss_function" in code.co_names for code in codes):
        return "its forward does not call loss_function"
    has_its_own = any(library.is_overridden(model, name) for name in (ATTRIBUTE, "loss_function"))
    if has_its_own or not library.has_plain_causal_loss(model):
        return "its loss is not transformers' own causal one"
    return None


def loss_function(
    self: Switch,
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Tensor:
    model = self.module()
    runs_ours = self.journal.decide(_runs_ours, model, self, logits)
    if isinstance(logits, DeferredLogits) and (
        not runs_ours or logits.built is not None or logits.shape[-1] != vocab_size
    ):
        logits = logits.build()
    if not runs_ours:
        options = {"ignore_index": ignore_index, "shift_labels": shift_labels, **kwargs}
        return library.stock_loss(model)(
            logits, labels, vocab_size, num_items_in_batch=num_items_in_batch, **options
        )

    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    target = shift_labels.reshape(-1).to(logits.device)
    loss = _cross_entropy(
        logits,
        target,
        vocab_size,
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        dtype=torch.float32,
    )
    if num_items_in_batch is None:
        return loss
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss / num_items_in_batch


def _runs_ours(model: Module, switch: Switch, logits: Any) -> bool:
    if not switch.is_on or isinstance(logits, Proxy):
        return False
    if observers.are_functions_watched():
        reason = observers.WATCHED_FUNCTIONS
    elif not library.has_plain_causal_loss(model):
        reason = "a loss that has been replaced"
    elif hasattr(logits, "device_mesh"):  # loss_parallel() knows PyTorch's operators only
        reason = "logits that are a DTensor"
    else:
        return True
    note_fallback("loss_function", reason)
    return False


def _cross_entropy(logits: Any, target: Tensor, vocab_size: int, **options: Any) -> Tensor:
    if not isinstance(logits, DeferredLogits):
        return functional.cross_entropy(
            lazy_snapshot(logits).reshape(-1, vocab_size), target, **options
        )
    temperature, softcap = logits.scaling()
    return functional.linear_cross_entropy(
        logits.hidden.reshape(-1, logits.hidden.size(-1)),
        logits.head.weight,
        target,
        linear_bias=logits.head.bias,
        temperature=temperature,
        softcap=softcap,
        **options,
    )
