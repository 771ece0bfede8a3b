"""One op on one shape: our call, stock PyTorch's, and how far ours is from float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_normops import functional, random
from torch_normops._check import accuracy, reference
from torch_normops.functional._group_norm import STOCK_ACTIVATIONS


@dataclass(frozen=True)
class Contest:
    ours: Callable[[], Any]
    stock: Callable[[], Any]
    error: Callable[[], float]  # ours, as a share of the promised bound


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    shape: tuple[int, ...]
    arg: tuple[int, ...]  # the group count, or the reduced dims
    channels_last: bool = False

    def contest(self, dtype: torch.dtype, device: str = "cpu") -> Contest:
        generator = torch.Generator(device).manual_seed(0)
        x = torch.randn(self.shape, generator=generator, device=device).to(dtype)
        if self.channels_last:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        return CONTESTS[self.op](x, self.arg)


def _group_norm(activation: str, x: Tensor, arg: Sequence[int]) -> Contest:
    (groups,) = arg
    weight = torch.linspace(0.5, 1.0, x.size(1)).to(x)
    bias = torch.linspace(-1.0, 1.0, x.size(1)).to(x)
    ours = partial(functional.group_norm, x, groups, weight, bias, activation=activation)

    def error() -> float:
        plain, mean, variance = reference.group_norm(x, groups)
        exact = reference.group_norm(x, groups, weight, bias, activation=activation)[0]
        # No weight is above 1, and no activation is steeper than 1.13.
        bound = 1.13 * accuracy.group_norm_bound(plain, mean, variance, 1e-5, x.dtype)
        return accuracy.share_of_bound(ours(), exact, bound + accuracy.ulp(exact, x.dtype))

    activate = STOCK_ACTIVATIONS[activation]
    return Contest(ours, lambda: activate(F.group_norm(x, groups, weight, bias)), error)


def _softmax(name: str, x: Tensor, dims: Sequence[int]) -> Contest:
    ours = partial(getattr(functional, name), x, tuple(dims))
    # Flattened beforehand, so that stock PyTorch is timed on its kernel alone.
    stock = partial(getattr(F, name), x.flatten(dims[0], dims[-1]), dims[0])

    def error() -> float:
        exact = getattr(reference, name)(x, dims)
        bound = accuracy.relative_bound if name == "softmax" else accuracy.log_softmax_bound
        return accuracy.share_of_bound(ours(), exact, bound(exact, x.dtype))

    return Contest(ours, stock, error)


def _l2_normalize(x: Tensor, dims: Sequence[int]) -> Contest:
    ours = partial(functional.normalize, x, dim=tuple(dims))

    def error() -> float:
        exact = reference.l2_normalize(x, dims, 1e-12)
        return accuracy.share_of_bound(ours(), exact, accuracy.relative_bound(exact, x.dtype))

    return Contest(ours, partial(F.normalize, x, dim=tuple(dims)), error)  # type: ignore[arg-type]


def _extrema(ends: Sequence[str], x: Tensor, dims: Sequence[int]) -> Contest:
    ours = partial(getattr(functional, "".join(ends)), x, tuple(dims))
    flat = x.flatten(dims[0], dims[-1])

    def error() -> float:
        exact = [part for end in ends for part in reference.extreme(x, dims, end)]
        right = all(torch.equal(a.to(b.dtype), b) for a, b in zip(ours(), exact, strict=True))
        return 0.0 if right else math.inf

    return Contest(ours, lambda: [getattr(torch, end)(flat, dims[0]) for end in ends], error)


def _truncated_normal(x: Tensor, _: Sequence[int]) -> Contest:
    ours = partial(
        random.truncated_normal, x.shape, key=1, counter=2, dtype=x.dtype, device=x.device
    )

    def error() -> float:
        stream_dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        with x.device:
            exact = reference.truncated_normal(x.numel(), 1, 2, stream_dtype).double().view(x.shape)
        bound = accuracy.truncated_normal_bound(exact, x.dtype)
        return accuracy.share_of_bound(ours(), exact, bound)

    return Contest(ours, lambda: torch.nn.init.trunc_normal_(torch.empty_like(x)), error)


CONTESTS: dict[str, Callable[[Tensor, Sequence[int]], Contest]] = {
    "group_norm": partial(_group_norm, "none"),
    "group_norm_silu": partial(_group_norm, "silu"),
    "group_norm_gelu": partial(_group_norm, "gelu"),
    "softmax": partial(_softmax, "softmax"),
    "log_softmax": partial(_softmax, "log_softmax"),
    "l2_normalize": _l2_normalize,
    "max": partial(_extrema, ["max"]),
    "min": partial(_extrema, ["min"]),
    "minmax": partial(_extrema, ["min", "max"]),
    "truncated_normal": _truncated_normal,
}
