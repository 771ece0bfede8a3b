"""GroupNorm, which InstanceNorm is a case of."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_normops._activations import activate, in_dtype
from torch_normops._check import accuracy
from torch_normops._check.contest import Contest, parameters_for, public_call
from torch_normops._moments import Moments
from torch_normops._norm_steps import Options, by_channel, over_channels
from torch_normops._ops._description import Family, Lines, Operator, Role, leaf
from torch_normops._ops._results import like, widened


def _groups_of(input: Tensor, num_groups: int) -> Tensor:
    samples, channels, *pixels = input.shape
    return widened(input).reshape(samples, num_groups, channels // num_groups * math.prod(pixels))


def _finish(standardized: Tensor, input: Tensor, options: Options) -> Tensor:
    return options.finish(standardized.reshape(input.shape), partial(by_channel, input=input))


def _formula(
    input: Tensor, num_groups: int, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    options, moments = Options(*args, **kwargs), Moments(_groups_of(input, num_groups))
    output = _finish(moments.standardized(options.eps), input, options)
    return like(input, output, dtype), *moments.mean_and_variance()


def _instance_formula(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _formula(input, torch.sym_max(input.size(1), 1), *args, **kwargs)


def _apply_formula(
    input: Tensor, mean: Tensor, variance: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    options = Options(*args, **kwargs)
    # Halved, the difference cannot overflow. And ONNX's optimizer would drop a tiny addend.
    halves = _groups_of(input, mean.size(1)) * 0.5 - mean[..., None] * 0.5
    total = (variance * 2**40 + options.eps * 2**40).sqrt() * 2**-20
    deviation = torch.where(variance < 1, total, (variance + options.eps).sqrt())
    return like(input, _finish(halves / (deviation[..., None] * 0.5), input, options))


def _onnx(
    input: Tensor, num_groups: int | None, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """InstanceNorm's has no group count."""
    options = Options(*args, **kwargs)

    def native(input: Tensor, *parameters: Tensor | None) -> Tensor:
        weight, bias = (p if p is None else in_dtype(p, input.dtype) for p in parameters)
        if num_groups is None:
            return torch.instance_norm(
                input, weight, bias, None, None, True, 0.0, options.eps, False
            )
        return torch.group_norm(input, num_groups, weight, bias, options.eps)

    # The exporters drop whichever results are not used.
    output, mean, variance = _formula(input, num_groups or input.size(1), *options)
    if input.dtype != torch.float64:  # for which ONNX Runtime lacks the native node
        output = over_channels(native, input, options)
    return output, mean, variance


def _contest(activation: str, x: Tensor, arg: Sequence[int]) -> Contest:
    """InstanceNorm's has no group count."""
    groups = arg[0] if arg else x.size(1)
    weight, bias = parameters_for(x, [x.size(1)])
    name, more = ("group_norm", [groups]) if arg else ("instance_norm", [None, None])
    ours = public_call(f"functional.{name}", x, *more, weight, bias, activation=activation)

    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        z = _formula(x, groups, weight, bias)[0]
        if activation == "leaky_relu":  # rounding decides the side of a z at the kink
            z = z + torch.where(ours() > 0, 1e-6, -1e-6).masked_fill(z.abs() > 1e-6, 0)
        return activate(z, activation)

    def bounds(exact: Tensor) -> list[Tensor]:
        plain = accuracy.group_norm_bound(*_formula(x.double(), groups), 1e-5, x.dtype)
        return [accuracy.activated_bound(plain, exact, x.dtype)]

    def gradient_bounds(grad: Tensor, *exact: Tensor) -> list[Tensor]:
        plain = _formula(x.double(), groups)
        return accuracy.group_norm_gradient_bounds(exact, grad, weight, plain, 1e-5)

    return Contest(
        ours,
        lambda: activate(getattr(F, name)(x, *more, weight, bias), activation),
        (x, weight, bias),
        formula,
        bounds,
        gradient_bounds,
    )


def _with_parameters(activation: str) -> tuple[object, ...]:
    return leaf(2, 4, 3), 2, leaf(4), leaf(4), 1e-2, activation


_TENSORS = {"input": Role.FULL, "weight": Role.PER_CHANNEL, "bias": Role.PER_CHANNEL}
_RESULTS = [Role.FULL, Role.PER_LINE, Role.PER_LINE]
_STATISTICS = dict.fromkeys(["mean", "variance", "grad_mean", "grad_variance"], Role.PER_LINE)

FAMILY = Family(
    [
        Operator(
            "group_norm",
            _TENSORS,
            _RESULTS,
            Lines.GROUPS,
            formula=_formula,
            onnx=_onnx,
            differentiable_samples=[
                *(partial(_with_parameters, act) for act in ("none", "silu", "gelu", "gelu_tanh")),
                lambda: (leaf(2, 4, 3), 2, leaf(2, 4), leaf(2, 4), 1e-2, "leaky_relu", 1.0, 0.2),
                lambda: (leaf(2, 3, 2, 4).movedim(-1, 1), 2, None, leaf(4)),
                lambda: (leaf(2, 6).detach(), 2, leaf(6)),
            ],
            samples=[lambda: (leaf(2, 4, 3, dtype=torch.half), 2, leaf(4, dtype=torch.float32))],
        ),
        Operator(
            "_widened_group_norm",
            _TENSORS,
            _RESULTS,
            Lines.GROUPS,
            formula=partial(_formula, dtype=torch.float32),
            onnx=lambda input, *args, **kwargs: _onnx(widened(input), *args, **kwargs),
            samples=[lambda: (leaf(2, 4, 3, dtype=torch.half), 2, leaf(4, dtype=torch.half))],
        ),
        Operator(
            "instance_norm",
            _TENSORS,
            _RESULTS,
            Lines.GROUPS,
            formula=_instance_formula,
            onnx=lambda input, *args, **kwargs: _onnx(input, None, *args, **kwargs),
            differentiable_samples=[lambda: (leaf(2, 2, 3), leaf(2), leaf(2), 1e-2, "leaky_relu")],
        ),
        Operator(
            "apply_instance_norm",
            _TENSORS | dict.fromkeys(["mean", "variance"], Role.PER_LINE),
            [Role.FULL],
            Lines.GROUPS,
            formula=_apply_formula,
            onnx=_apply_formula,
            differentiable_samples=[
                lambda: (
                    leaf(2, 4, 3),
                    *leaf(2, 2, 4).exp().detach(),
                    leaf(4),
                    leaf(4),
                    0.1,
                    "relu",
                )
            ],
        ),
        # Tracing turns it into group_norm and a copy.
        Operator(
            "group_norm_",
            _TENSORS,
            _RESULTS[1:],
            Lines.GROUPS,
            samples=[lambda: (torch.randn(2, 4, 3), 2, torch.randn(4), None, 1e-5, "gelu")],
        ),
        Operator(
            "_group_norm_backward",
            _TENSORS | _STATISTICS | {"grad_output": Role.FULL},
            list(_TENSORS.values()),
            Lines.GROUPS,
            samples=[
                lambda: (
                    *(leaf(2, 4, 3), leaf(2, 2), None, leaf(2, 2), leaf(2, 2).exp().detach()),
                    *(leaf(2, 4, 3), 2, leaf(4), leaf(4), 1e-5, "silu", [True, True, True]),
                )
            ],
        ),
    ],
    contests={
        "group_norm": partial(_contest, "none"),
        "group_norm_silu": partial(_contest, "silu"),
        "group_norm_gelu": partial(_contest, "gelu"),
        "instance_norm": partial(_contest, "none"),
        "instance_norm_leaky_relu": partial(_contest, "leaky_relu"),
    },
    self_check=[
        ("group_norm", "group_norm", (2, 320, 32, 32), (32,)),
        ("group_norm, channels last", "group_norm", (2, 320, 32, 32), (32,), True),
        ("group_norm + silu", "group_norm_silu", (2, 320, 32, 32), (32,)),
        ("group_norm + gelu", "group_norm_gelu", (1, 512, 999), (512,)),
        ("instance_norm + leaky", "instance_norm_leaky_relu", (1, 32, 128, 128), ()),
    ],
)
