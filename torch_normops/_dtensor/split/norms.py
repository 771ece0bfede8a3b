"""LayerNorm and RMSNorm of split lines, and GroupNorm of images that are split."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_normops._dtensor.split.affine import Affine
from torch_normops._dtensor.split.deviations import Deviations
from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._norm_steps import Options
from torch_normops._ops._results import like


class _Standardized:
    """``(input - mean) / sqrt(variance + eps)``, and the gradient through that."""

    def __init__(self, lines: SplitLines, input: Tensor, centered: bool, eps: float) -> None:
        self._lines, self._centered = lines, centered
        root = math.sqrt(abs(eps))
        self.line = line = Deviations(lines, input, centered, floor=root)
        scaled_eps = (line.scale * root).square() * math.copysign(1, eps)
        self.divisor = (line.mean_square + scaled_eps).sqrt()
        if eps > 0:  # however small, it leaves a constant line zeros
            self.divisor.clamp_min_(torch.finfo(line.values.dtype).tiny)
        self.values = line.values.div_(line.narrowed(self.divisor))

    def backward_(self, grad: Tensor) -> Tensor:
        """Overwrites ``grad``."""
        terms = [grad * self.values] + [grad] * self._centered
        projection, *mean = map(self.line.narrowed, self._lines.means(*terms))
        if self._centered:
            grad.sub_(*mean)
        return self.line.divide_(grad.sub_(self.values * projection), self.divisor)


def _like_parameters(grads: Sequence[Tensor | None], options: Options) -> list[Tensor | None]:
    return [
        None if grad is None or own is None else grad.reshape(own.shape).to(own.dtype)
        for grad, own in zip(grads, options[:2], strict=True)
    ]


def _layer_norm(centered: bool, lines: SplitLines, input: Tensor, dim: Any, **given: Any) -> Tensor:
    options = Options(**given)
    standardized = _Standardized(lines, input, centered, options.eps)
    return like(input, Affine(standardized.values, lines.dims, options).forward())


def _add_layer_norm(
    centered: bool, lines: SplitLines, input: Tensor, residual: Tensor, **given: Any
) -> list[Tensor]:
    total = like(input, input + residual)
    return [_layer_norm(centered, lines, total, **given), total]


def _layer_norm_backward(
    lines: SplitLines,
    grad_output: Tensor,
    grad_sum: Tensor | None,
    input: Tensor,
    dim: Any,
    centered: bool,
    output_mask: Sequence[bool],
    **given: Any,
) -> list[Any]:
    options = Options(**given)
    standardized = _Standardized(lines, input, centered, options.eps)
    affine = Affine(standardized.values, lines.dims, options)
    grad, *of_parameters = affine.backward(grad_output, output_mask)
    if grad is not None:
        grad = standardized.backward_(grad)
        grad = like(input, grad if grad_sum is None else grad.add_(grad_sum))
    return [grad, *_like_parameters(of_parameters, options)]


def _in_groups(images: Tensor, groups: int) -> Tensor:
    return images.unflatten(1, (groups, images.size(1) // groups))


def _standardized_groups(
    lines: SplitLines, input: Tensor, groups: int, eps: float
) -> tuple[_Standardized, int]:
    """As [N, groups, channels, *], and a group's count. ``lines`` are along the pixels alone."""
    grouped = _in_groups(input, groups)
    lines = replace(lines, dims=range(2, grouped.dim()), count=lines.count * grouped.size(2))
    return _Standardized(lines, grouped, True, eps), lines.count


def _group_norm(
    lines: SplitLines,
    input: Tensor,
    num_groups: int | None = None,
    dtype: torch.dtype | None = None,
    **given: Any,
) -> list[Tensor]:
    """InstanceNorm has no group count."""
    options = Options(**given)
    groups, _ = _standardized_groups(lines, input, num_groups or input.size(1), options.eps)
    output = Affine(groups.values.flatten(1, 2), [1], options).forward()
    statistics = (groups.line.narrowed(s) for s in (groups.line.mean, groups.line.variance()))
    return [like(input, output, dtype), *(each.flatten(1).contiguous() for each in statistics)]


def _widened_group_norm(lines: SplitLines, input: Tensor, **given: Any) -> list[Tensor]:
    return _group_norm(lines, input, dtype=torch.promote_types(input.dtype, torch.float32), **given)


def _group_norm_in_place(lines: SplitLines, input: Tensor, **given: Any) -> list[Tensor]:
    output, *statistics = _group_norm(lines, input, **given)
    input.copy_(output)
    return statistics


def _group_norm_backward(
    lines: SplitLines,
    grad_output: Tensor,
    grad_mean: Tensor | None,
    grad_variance: Tensor | None,
    input: Tensor,
    num_groups: int,
    output_mask: Sequence[bool],
    **given: Any,
) -> list[Any]:
    options = Options(*(given[name] for name in Options._fields))
    # Measured again, since the saved variance may be out of range.
    groups, count = _standardized_groups(lines, input, num_groups, options.eps)
    affine = Affine(groups.values.flatten(1, 2), [1], options)
    grad, *of_parameters = affine.backward(grad_output, output_mask)
    # As partial sums, 16-bit ones would be rounded on every rank.
    of_parameters = _like_parameters(lines.ranks.added(*of_parameters), options)
    if grad is None:
        return [None, *of_parameters]
    grad, line = groups.backward_(_in_groups(grad, num_groups)), groups.line
    if grad_mean is not None:
        grad.add_(grad_mean.reshape(line.scale.shape) / count)
    if grad_variance is not None:
        slope = grad_variance.reshape(line.scale.shape) * (
            groups.divisor / line.scale * (2 / count)
        )
        grad.add_(groups.values * line.narrowed(slope))
    return [like(input, grad.flatten(1, 2)), *of_parameters]


SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    "layer_norm": partial(_layer_norm, True),
    "rms_norm": partial(_layer_norm, False),
    "add_layer_norm": partial(_add_layer_norm, True),
    "add_rms_norm": partial(_add_layer_norm, False),
    "_layer_norm_backward": _layer_norm_backward,
    "group_norm": _group_norm,
    "instance_norm": _group_norm,
    "_widened_group_norm": _widened_group_norm,
    "group_norm_": _group_norm_in_place,
    "_group_norm_backward": _group_norm_backward,
}
