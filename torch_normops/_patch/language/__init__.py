"""The loss and the sampling of transformers' language models. That library is never imported."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from torch_normops._patch import forwards, library_hooks
from torch_normops._patch.language import head, library, loss, rehearsal, sampling
from torch_normops._patch.switch import LanguageParts, switch_of

LOSS, NO_LOGITS, SAMPLING = "cross-entropy", "loss=True", "sampling=True"
ATTRIBUTES = {LOSS: "loss_function", NO_LOGITS: "forward", SAMPLING: "generate"}
ADVICE = {
    NO_LOGITS: "To train faster and in less memory, pass loss=True. Training then gives no logits.",
    SAMPLING: "To sample faster, pass sampling=True. A seed then gives other tokens.",
}
NO_MODEL = "loss= and sampling= changed nothing: they are for the language models of transformers."


class Survey:
    """What can be switched in one model, and what of that is asked for, now or earlier."""

    def __init__(self, model: Module, wants_no_logits: bool, wants_sampling: bool) -> None:
        switch, head_name = switch_of(model), head.name_in(model)
        earlier = switch.language if switch and switch.is_on else LanguageParts()
        self.wanted = {
            LOSS: True,
            NO_LOGITS: wants_no_logits or earlier.head is not None,
            SAMPLING: wants_sampling or earlier.sampling,
        }
        unknown = library.why_unknown()
        of_loss = unknown or loss.obstacle(model)
        self.obstacles = {
            LOSS: of_loss,
            NO_LOGITS: of_loss or _why_logits_are_needed(model, head_name),
            SAMPLING: unknown or sampling.obstacle(model),
        }
        is_on = {part: self.wanted[part] and not why for part, why in self.obstacles.items()}
        # An obstacle that came after an earlier call may go again, and is looked for on each call.
        self.parts = LanguageParts(
            is_on[LOSS] or earlier.loss,
            head_name if is_on[NO_LOGITS] else earlier.head,
            is_on[SAMPLING] or earlier.sampling,
        )


def methods_for(parts: LanguageParts) -> dict[str, Callable[..., Any]]:
    """Besides ``forward``."""
    methods: dict[str, Callable[..., Any]] = {}
    if parts.loss:
        methods[loss.ATTRIBUTE] = loss.loss_function
    if parts.sampling:
        methods[sampling.ATTRIBUTE] = sampling.get_logits_processor
    return methods


def _why_logits_are_needed(model: Module, head_name: str | None) -> str | None:
    if head_name is None:
        reason: str | None = "no linear head of its own"
    elif not library_hooks.is_replaceable(model):
        reason = "a forward bound on the instance"
    elif not library.is_own_forward(type(model).forward):
        reason = "a forward that is not transformers' own"
    elif forwards.neighbours(model):
        reason = "a forward that is taken for fusing a norm"
    elif head.for_class(type(model)) is None:
        reason = rehearsal.UNCLEAR
    else:
        child = model.get_submodule(head_name)
        reason = head.obstacle(child) or rehearsal.obstacle(model, head_name)
    return reason and f"it has {reason}"
