"""Top-k, and the filters and draws of sampling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops import _pytorch
from torch_normops._check.contest import Contest, public_call
from torch_normops._ops._description import Family, Operator, Role, leaf
from torch_normops._selection import filter_logits_formula, sample_formula, topk_formula


def _native_topk(input: Tensor, k: int, dim: Sequence[int] = (-1,), *flags: bool) -> Any:
    return tuple(_pytorch.topk(input, k, dim[0], *flags))


def _topk(x: Tensor, arg: Sequence[int]) -> Contest:
    k, no_error = arg[0], x.new_zeros(())
    return Contest(
        public_call("functional.topk", x, k),
        lambda: _pytorch.topk(x, k),
        (x,),
        lambda x: topk_formula(x, k),
        lambda *exact: [no_error] * 2,
        lambda grad, exact: [no_error],
    )


def sample_by_sorting(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """The steps that text generation libraries take, each over the whole vocabulary."""
    scores = logits.float()
    if top_k:
        scores = scores.masked_fill(scores < _pytorch.topk(scores, top_k)[0][..., -1:], -math.inf)
    if top_p < 1:
        rising, order = scores.sort()
        is_dropped = rising.softmax(-1).cumsum(-1) <= 1 - top_p
        scores = scores.masked_fill(is_dropped.scatter(-1, order, is_dropped), -math.inf)
    return scores.softmax(-1).view(-1, logits.size(-1)).multinomial(1).view(logits.shape[:-1])


def _sample(x: Tensor, arg: Sequence[int]) -> Contest:
    top_k, top_p, rows = arg[0], arg[1] / 100, x.shape[:-1]
    seeds = torch.arange(math.prod(rows), device=x.device).view(rows)
    return Contest(
        public_call("functional.sample", x, top_k=top_k, top_p=top_p, seed=seeds),
        lambda: sample_by_sorting(x, top_k, top_p),
        (x,),
        lambda x: sample_formula(x, seeds, top_k=top_k, top_p=top_p),
        lambda exact: [x.new_zeros(())],
    )


def _by_row(*shape: int) -> tuple[Tensor, ...]:
    """In range even when a test doubles them."""
    top_p, min_p = torch.rand(shape) / 4 + 0.2, torch.rand(shape) / 9
    return torch.rand(shape) + 0.5, torch.randint(5, shape), top_p, min_p


_NUMBERS = 1.0, 0, 1.0, 0.0
_SETTINGS = dict.fromkeys(
    (f"row_{name}" for name in ("temperature", "top_k", "top_p", "min_p")), Role.PER_LINE
)

FAMILY = Family(
    [
        Operator(
            "topk",
            {"input": Role.FULL},
            [Role.FULL] * 2,
            formula=topk_formula,
            onnx=_native_topk,
            differentiable_samples=[
                lambda: (leaf(3, 7), 2),
                lambda: (leaf(2, 5, 3), 4, [1], False),
                lambda: (leaf(), 1),
            ],
        ),
        Operator(
            "filter_logits",
            {"logits": Role.FULL} | _SETTINGS,
            [Role.FULL],
            formula=filter_logits_formula,
            onnx=filter_logits_formula,
            differentiable_samples=[lambda: (leaf(3, 7), [1], 0.7)],
            samples=[
                lambda: (leaf(3, 9), [-1], 0.7, 5, 0.9, 0.1),
                lambda: (leaf(2, 9, 3), [1], *_NUMBERS, *_by_row(2, 3)),
            ],
        ),
        Operator(
            "sample",
            {"logits": Role.FULL, "seeds": Role.PER_LINE} | _SETTINGS,
            [Role.PER_LINE],
            formula=sample_formula,
            samples=[
                lambda: (leaf(3, 9), torch.arange(3), 2**40, [-1], 0.7, 5, 0.9, 0.1),
                lambda: (leaf(9, 3), torch.arange(3), 0, [0], *_NUMBERS, *_by_row(3)),
            ],
        ),
    ],
    contests={"topk": _topk, "sample": _sample},
    self_check=[
        ("topk", "topk", (8, 50257), (50,)),
        ("sample", "sample", (8, 50257), (50, 90)),
    ],
)
