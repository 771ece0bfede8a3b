"""One op on one input: our call, stock PyTorch's, and how far ours is from float64."""

import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_normops._check.accuracy import share_of_bound


@dataclass(frozen=True)
class Contest:
    ours: Callable[[], Any]
    stock: Callable[[], Any]
    inputs: tuple[Tensor, ...]
    formula: Callable[..., Any]  # gives the exact results from the inputs in float64
    bounds: Callable[..., Sequence[Tensor]]  # on each result's error, given the exact results
    # The same for the inputs' gradients, given the one that came in and then the exact ones.
    gradient_bounds: Callable[..., Sequence[Tensor]] | None = None

    def error(self) -> float:
        """Ours, as a share of the promised bound."""
        exact = tree_leaves(self.formula(*(input.detach().double() for input in self.inputs)))
        return _largest_share(tree_leaves(self.ours()), exact, self.bounds(*exact))

    @property
    def gradient_error(self) -> Callable[[Sequence[Tensor], Tensor], float] | None:
        """The same for the inputs' gradients, given the one that came in to every result.

        None without a backward pass.
        """
        return self.gradient_bounds and partial(self._gradient_error, self.gradient_bounds)

    @torch.enable_grad()
    def _gradient_error(
        self, bounds: Callable[..., Sequence[Tensor]], gradients: Sequence[Tensor], grad: Tensor
    ) -> float:
        leaves = [input.detach().double().requires_grad_() for input in self.inputs]
        results = [result for result in tree_leaves(self.formula(*leaves)) if result.requires_grad]
        exact = torch.autograd.grad(results, leaves, [grad.double()] * len(results))
        return _largest_share(gradients, exact, bounds(grad, *exact))


def _largest_share(
    actual: Sequence[Tensor], exact: Sequence[Tensor], bounds: Sequence[Tensor]
) -> float:
    return max(share_of_bound(*each) for each in zip(actual, exact, bounds, strict=True))


def parameters_for(x: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A norm's weight, which is at most 1, and its bias."""
    weight, bias = (torch.linspace(low, 1, math.prod(shape)).to(x).view(shape) for low in (0.5, -1))
    return weight.requires_grad_(x.requires_grad), bias.requires_grad_(x.requires_grad)


def public_call(name: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Of a function such as "functional.softmax". By name, since it imports the descriptions."""
    return partial(pkgutil.resolve_name(f"torch_normops.{name}"), *args, **kwargs)
