"""L2 normalization."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_normops import _pytorch
from torch_normops._activations import in_dtype
from torch_normops._check import accuracy
from torch_normops._check.contest import Contest, public_call
from torch_normops._dims import ascending
from torch_normops._layout import surely
from torch_normops._ops._description import Family, Operator, Role, leaf
from torch_normops._ops._results import like, widened


def _formula(input: Tensor, dim: Sequence[int] | None = None, eps: float = 0.0) -> Tensor:
    if surely(input.numel() == 0):
        return input.clone()
    dims = ascending("l2_normalize", dim, input.dim())
    values = widened(input)
    # Scaled to a peak of 1, the squares neither overflow nor vanish.
    peak = values.detach().abs().amax(dims, keepdim=True)
    scale = torch.where((peak > 0) & (peak < math.inf), peak, torch.ones_like(peak))
    scaled = values / scale
    squares = (scaled * scaled).sum(dims, keepdim=True)
    is_zero = squares == 0
    length = squares.masked_fill(is_zero, 1).sqrt()
    output = (scaled / length).masked_fill(is_zero, 0)
    info = torch.finfo(values.dtype)
    if eps >= info.tiny * info.eps:  # a smaller one is below every norm but 0, and rounds to 0
        output = torch.where(is_zero | (length * scale < eps), values / eps, output)
    return like(input, output)


def _onnx(input: Tensor, dim: list[int] | None = None, eps: float = 0.0) -> Tensor:
    values = widened(input)  # float16 can hold neither the squares nor the usual eps
    dims: Any = ascending("l2_normalize", dim, input.dim())
    floor = max(eps, torch.finfo(values.dtype).tiny)  # so that a zero vector gives zeros
    return in_dtype(_pytorch.normalize(values, 2.0, dims, floor), input.dtype)


def _contest(x: Tensor, arg: Sequence[int]) -> Contest:
    dims: Any = tuple(arg)

    def gradient_bounds(grad: Tensor, _: Tensor) -> list[Tensor]:
        norm = x.double().norm(2, dims, keepdim=True).clamp_min(1e-12)
        term = grad.double().abs().amax(dims, keepdim=True) / norm
        return [accuracy.gradient_bound(term, x.dtype)]

    return Contest(
        public_call("functional.normalize", x, dim=dims),
        partial(_pytorch.normalize, x, dim=dims),
        (x,),
        partial(_formula, dim=dims, eps=1e-12),
        lambda exact: [accuracy.relative_bound(exact, x.dtype)],
        gradient_bounds,
    )


FAMILY = Family(
    [
        Operator(
            "l2_normalize",
            {"input": Role.FULL},
            [Role.FULL],
            formula=_formula,
            onnx=_onnx,
            differentiable_samples=[
                lambda: (leaf(2, 3, 4),),
                lambda: (leaf(2, 3, 4), [0, 2], 1e-12),
                lambda: (leaf(8, 3), [1], 1.5),
            ],
        ),
        Operator(
            "_l2_normalize_backward",
            {"input": Role.FULL, "grad_output": Role.FULL},
            [Role.FULL],
            samples=[lambda: (leaf(2, 4, 3), leaf(2, 4, 3), [1], 0.0)],
        ),
    ],
    contests={"l2_normalize": _contest},
    self_check=[("l2_normalize", "l2_normalize", (2048, 384), (1,))],
)
