"""``sampling=True``: ``generate`` gets its scores without sorting a row, and our draw."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from torch_normops import functional
from torch_normops._fallback import KERNEL_DEVICES, note_fallback
from torch_normops._patch import observers
from torch_normops._patch.language import library
from torch_normops._patch.switch import Switch
from torch_normops._wrappers import is_wrapped

ATTRIBUTE = "_get_logits_processor"
_SPARE_CANDIDATES = 32  # beyond twice top_k, for tokens that tie with the last one


def obstacle(model: Module) -> str | None:
    if library.is_overridden(model, ATTRIBUTE) or library.is_overridden(model, "_sample"):
        return "it has a way of its own to sample"
    return None


def get_logits_processor(self: Switch, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    model: Any = self.module()
    processors = getattr(type(model), ATTRIBUTE)(model, generation_config, *args, **kwargs)
    # Continuous batching gives no length, and picks processors by their classes.
    is_sampling = generation_config.do_sample and "input_ids_seq_length" in kwargs
    if not is_sampling or not self.language.sampling:
        return processors
    if observers.are_functions_watched() or is_wrapped("softmax"):
        reason = "a TorchFunctionMode or a wrapped F.softmax"
    elif (device := torch.device(kwargs.get("device") or "cpu").type) not in KERNEL_DEVICES:
        reason = f"device {device}"
    else:
        return type(processors)([*_without_sorts(processors), _DrawnByUs()])
    note_fallback("sampling=True", reason)
    return processors


def _without_sorts(processors: Sequence[Any]) -> list[Any]:
    def only_drops_the_lowest(processor: Any) -> bool:
        return library.is_warper(processor, "Temperature", "TopK", "TopP", "MinP")

    replaced: list[Any] = []
    for is_known, group in itertools.groupby(processors, only_drops_the_lowest):
        run = list(group)
        leading = next((p for p in run if not library.is_warper(p, "Temperature")), None)
        if is_known and library.is_warper(leading, "TopK"):
            replaced.append(_AmongTopK(leading.top_k, run))  # type: ignore[union-attr]
        else:
            replaced += [_TopP(p) if library.is_warper(p, "TopP") else p for p in run]
    return replaced


class _AmongTopK:
    """Runs transformers' own filters on the few tokens that top-k can keep."""

    def __init__(self, top_k: int, warpers: Sequence[Any]) -> None:
        self._top_k, self._warpers = top_k, warpers

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        count = 2 * self._top_k + _SPARE_CANDIDATES
        if count < scores.size(-1):
            best, tokens = functional.topk(scores, count)
            last = best[..., -1]
            if not ((last == best[..., self._top_k - 1]) & (last > -math.inf)).any():
                return _spread(self._filtered(input_ids, best), tokens, scores)
            note_fallback("sampling=True", "a long run of ties at top_k")
        return self._filtered(input_ids, scores)

    def _filtered(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        for warper in self._warpers:
            scores = warper(input_ids, scores)
        return scores


class _TopP:
    """Sorts only what ``filter_logits`` keeps, to cut among the last ties as transformers does."""

    def __init__(self, warper: Any) -> None:
        self._top_p, self._least = warper.top_p, warper.min_tokens_to_keep

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        top_p = max(self._top_p, sys.float_info.min)  # transformers takes 0 too
        kept = functional.filter_logits(scores, top_p=top_p) != -math.inf
        count = min(max(int(kept.count_nonzero(-1).max()), self._least), scores.size(-1))
        best, tokens = functional.topk(scores, count)
        shares = functional.softmax(scores, -1).gather(-1, tokens).double()
        is_cut = shares.cumsum(-1) - shares >= self._top_p
        is_cut[..., : self._least] = False
        return _spread(best.masked_fill(is_cut, -math.inf), tokens, scores)


def _spread(values: Tensor, tokens: Tensor, like: Tensor) -> Tensor:
    """Whole rows of scores. If they go straight to the draw, it need only look at ``values``."""
    scores = torch.full_like(like, -math.inf).scatter_(-1, tokens, values)
    return _marked(scores, lambda: tokens.gather(-1, _draw(values)))


def _draw(scores: Tensor) -> Tensor:
    return functional.sample(scores).unsqueeze(-1)


def _marked(tensor: Tensor, draw: Callable[[], Tensor], are_probabilities: bool = False) -> Tensor:
    if type(tensor) is not Tensor:
        return tensor
    marked = tensor.as_subclass(_Marked)
    marked.mark = draw, are_probabilities
    return marked


class _DrawnByUs:
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return _marked(scores, lambda: _draw(scores))


class _Marked(Tensor):
    """Reaches the ``softmax`` and ``multinomial`` that are inline in transformers' loop.

    It holds the true values, and its first use turns it into a plain tensor. So any other decoding
    method works as it did, and ``output_scores`` returns nothing of ours.
    """

    mark: tuple[Callable[[], Tensor], bool]  # the draw, and whether the softmax has been taken

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, draw, are_probabilities = kwargs or {}, None, False
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is cls:
                draw, are_probabilities = vars(leaf).pop("mark")
                leaf.__class__ = Tensor  # type: ignore[assignment]
        if draw is not None and len(args) == 1:
            if are_probabilities:
                if function is torch.multinomial and kwargs == {"num_samples": 1}:
                    return draw()
            elif function is F.softmax and kwargs["dim"] == -1 and kwargs["dtype"] is None:
                return _marked(functional.softmax(args[0], -1), draw, are_probabilities=True)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
