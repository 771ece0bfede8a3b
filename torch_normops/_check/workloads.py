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
from torch_normops._activations import activate
from torch_normops._check import accuracy, reference


@dataclass(frozen=True)
class Contest:
    ours: Callable[[], Any]
    stock: Callable[[], Any]
    error: Callable[[], float]  # ours, as a share of the promised bound
    inputs: tuple[Tensor, ...]
    # The same for the inputs' gradients, given the one that came in. None without a backward pass.
    gradient_error: Callable[[Sequence[Tensor], Tensor], float] | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    shape: tuple[int, ...]
    arg: tuple[int, ...]  # the group count, or the reduced dims
    channels_last: bool = False

    def contest(self, dtype: torch.dtype, device: str = "cpu", training: bool = False) -> Contest:
        generator = torch.Generator(device).manual_seed(0)
        x = torch.randn(self.shape, generator=generator, device=device).to(dtype)
        if self.channels_last:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        return CONTESTS[self.op](x.requires_grad_(training), self.arg)


def _exact_gradients(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [tensor.detach().double().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(formula(*leaves), leaves, grad.double())


def _group_norm(activation: str, x: Tensor, arg: Sequence[int]) -> Contest:
    (groups,) = arg
    weight = torch.linspace(0.5, 1.0, x.size(1)).to(x).requires_grad_(x.requires_grad)
    bias = torch.linspace(-1.0, 1.0, x.size(1)).to(x).requires_grad_(x.requires_grad)
    inputs = x, weight, bias
    ours = partial(functional.group_norm, x, groups, weight, bias, activation=activation)

    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.group_norm(x, groups, weight, bias, activation=activation)[0]

    def error() -> float:
        plain, mean, variance = reference.group_norm(x, groups)
        exact = formula(*inputs)
        # No weight is above 1, and no activation is steeper than 1.13.
        bound = 1.13 * accuracy.group_norm_bound(plain, mean, variance, 1e-5, x.dtype)
        return accuracy.share_of_bound(ours(), exact, bound + accuracy.ulp(exact, x.dtype))

    def gradient_error(gradients: Sequence[Tensor], grad: Tensor) -> float:
        exact, plain = _exact_gradients(formula, inputs, grad), reference.group_norm(x, groups)
        bounds = accuracy.group_norm_gradient_bounds(exact, grad, weight, plain, 1e-5)
        return max(map(accuracy.share_of_bound, gradients, exact, bounds))

    def stock() -> Tensor:
        return activate(F.group_norm(x, groups, weight, bias), activation)

    return Contest(ours, stock, error, inputs, gradient_error)


def _softmax(name: str, x: Tensor, dims: Sequence[int]) -> Contest:
    ours = partial(getattr(functional, name), x, tuple(dims))
    # Flattened beforehand, so that stock PyTorch is timed on its kernel alone.
    stock = partial(getattr(F, name), x.flatten(dims[0], dims[-1]), dims[0])
    formula = partial(getattr(reference, name), dims=dims)

    def error() -> float:
        exact = formula(x)
        bound = accuracy.relative_bound if name == "softmax" else accuracy.log_softmax_bound
        return accuracy.share_of_bound(ours(), exact, bound(exact, x.dtype))

    def gradient_error(gradients: Sequence[Tensor], grad: Tensor) -> float:
        if name == "softmax":
            bound = accuracy.softmax_gradient_bound(formula(x), grad, dims, x.dtype)
        else:
            bound = accuracy.log_softmax_gradient_bound(grad, dims, x.dtype)
        return accuracy.share_of_bound(gradients[0], _exact_gradients(formula, [x], grad)[0], bound)

    return Contest(ours, stock, error, (x,), gradient_error)


def _l2_normalize(x: Tensor, dims: Sequence[int]) -> Contest:
    ours = partial(functional.normalize, x, dim=tuple(dims))
    stock = partial(F.normalize, x, dim=tuple(dims))  # type: ignore[arg-type]
    formula = partial(reference.l2_normalize, dims=dims, eps=1e-12)

    def error() -> float:
        exact = formula(x)
        return accuracy.share_of_bound(ours(), exact, accuracy.relative_bound(exact, x.dtype))

    def gradient_error(gradients: Sequence[Tensor], grad: Tensor) -> float:
        # Written out, because autograd gives NaN for the square root at a zero vector.
        y, norm = formula(x), reference.l2_norm(x, dims).clamp_min(1e-12)
        exact = (grad - y * (y * grad).sum(tuple(dims), keepdim=True)) / norm
        term = grad.double().abs().amax(tuple(dims), keepdim=True) / norm
        return accuracy.share_of_bound(gradients[0], exact, accuracy.gradient_bound(term, x.dtype))

    return Contest(ours, stock, error, (x,), gradient_error)


def _extrema(ends: Sequence[str], x: Tensor, dims: Sequence[int]) -> Contest:
    ours = partial(getattr(functional, "".join(ends)), x, tuple(dims))
    flat = x.flatten(dims[0], dims[-1])

    def error() -> float:
        exact = [part for end in ends for part in reference.extreme(x, dims, end)]
        right = all(torch.equal(a.to(b.dtype), b) for a, b in zip(ours(), exact, strict=True))
        return 0.0 if right else math.inf

    def gradient_error(gradients: Sequence[Tensor], grad: Tensor) -> float:
        (exact,) = _exact_gradients(
            lambda x: torch.stack([reference.extreme(x, dims, end)[0] for end in ends]).sum(0),
            [x],
            grad,
        )
        return 0.0 if torch.equal(gradients[0], exact.to(x.dtype)) else math.inf

    def stock() -> list[Tensor]:
        return [part for end in ends for part in getattr(torch, end)(flat, dims[0])]

    return Contest(ours, stock, error, (x,), gradient_error)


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

    return Contest(ours, lambda: torch.nn.init.trunc_normal_(torch.empty_like(x)), error, (x,))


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
