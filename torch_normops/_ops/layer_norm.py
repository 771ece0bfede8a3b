"""LayerNorm and RMSNorm, alone and after a residual sum."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_normops._activations import activate, in_dtype
from torch_normops._check import accuracy
from torch_normops._check.contest import Contest, parameters_for, public_call
from torch_normops._dims import as_rows, ascending, from_rows
from torch_normops._moments import Moments, rms_normalized
from torch_normops._norm_steps import Options, by_position, over_dims, plain_norm
from torch_normops._ops._description import Family, Operator, Role, leaf
from torch_normops._ops._results import like, widened


def _formula(name: str, input: Tensor, dim: Any, *args: Any, **kwargs: Any) -> Tensor:
    options, dims = Options(*args, **kwargs), ascending(name, dim, input.dim())
    rows, eps = widened(as_rows(input, dims)), options.eps
    rows = Moments(rows).standardized(eps) if name == "layer_norm" else rms_normalized(rows, eps)
    lined_up = partial(by_position, input=input, dims=dims)
    return like(input, options.finish(from_rows(rows, input, dims), lined_up))


def _onnx(name: str, input: Tensor, dim: Any, *args: Any, **kwargs: Any) -> Tensor:
    options, dims = Options(*args, **kwargs), ascending(name, dim, input.dim())
    # RMSNorm's eps becomes an addend, which ONNX's optimizer drops if it is tiny.
    if input.dim() == 0 or (name == "rms_norm" and 0 < abs(options.eps) <= 1e-8):
        return _formula(name, input, dim, *options)
    weight, bias = (p if p is None else in_dtype(p, input.dtype) for p in options[:2])
    shape, centered = [int(input.size(d)) for d in dims], name == "layer_norm"
    native = plain_norm(getattr(torch, name), centered, shape, options.eps)
    return over_dims(native, input, dims, Options(weight, bias, *options[2:]), takes_bias=centered)


def _after_sum(
    norm: Any, name: str, input: Tensor, residual: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    total = like(input, input + residual)
    return norm(name, total, *args, **kwargs), total


def _stock(
    name: str, x: Tensor, dims: list[int], weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """As models write it with PyTorch alone."""
    if name == "rms_norm" and dims[-1] < x.dim() - 1:
        return (
            x * (x.square().mean(dims, keepdim=True) + 1e-5).rsqrt() * by_position(weight, x, dims)
        )
    centered, shape = name == "layer_norm", x.shape[dims[0] : dims[-1] + 1]
    plain = plain_norm(getattr(F, name), centered, shape, 1e-5)
    offset = 1.0 if weight.dim() > len(dims) else 0.0
    return over_dims(plain, x, dims, Options(weight, bias, weight_offset=offset), centered)


def _contest(
    name: str,
    x: Tensor,
    arg: Sequence[int],
    adds: bool = False,
    adaptive: bool = False,
    activation: str = "none",
) -> Contest:
    dims, centered = list(arg), name == "layer_norm"
    offset = 1.0 if adaptive and dims[0] > 0 else 0.0
    summed = [d for d in range(x.dim()) if d not in dims and not (offset and d == 0)]
    shape = x.shape[dims[0] : dims[-1] + 1]
    sizes = [1 if d in summed else size for d, size in enumerate(x.shape)] if offset else shape
    scale, bias = parameters_for(x, sizes)
    parameters = [(scale - offset).detach().requires_grad_(x.requires_grad), bias][: 1 + centered]
    residuals = [x.detach().flip(dims).requires_grad_(x.requires_grad)] if adds else []
    options: dict[str, Any] = {"eps": 1e-5, "activation": activation, "weight_offset": offset}
    total = (x + residuals[0] if adds else x).detach().double()

    def stock() -> Any:
        input = x + residuals[0] if adds else x
        output = activate(_stock(name, input, dims, *parameters), activation)
        return (output, input) if adds else output

    def formula(input: Tensor, *rest: Tensor) -> Any:
        if not adds:
            return _formula(name, input, dims, *rest, **options)
        rounded = total + (input + rest[0] - (input + rest[0]).detach())
        return _formula(name, rounded, dims, *rest[1:], **options), rounded

    def statistics() -> tuple[Tensor, Tensor, Tensor]:
        """The standardized input, the deviation, and the mean's size in units of that."""
        mean = total.mean(dims, keepdim=True) * centered
        deviation = ((total - mean).square().mean(dims, keepdim=True) + 1e-5).sqrt()
        return (total - mean) / deviation, deviation, mean.abs() / deviation

    def bounds(exact: Tensor, *sums: Tensor) -> list[Tensor]:
        z, _, mean = statistics()
        bound = accuracy.activated_bound(accuracy.norm_bound(z, mean, x.dtype), exact, x.dtype)
        return [bound, *map(torch.zeros_like, sums)]

    def gradient_bounds(grad: Tensor, *exact: Tensor) -> list[Tensor]:
        z, deviation, mean = statistics()
        term = grad.double().abs().amax(dims, keepdim=True) * (1 / deviation + adds)
        own = accuracy.norm_gradient_bounds(exact[adds:], grad, z, mean, term, summed)
        return own[:adds] + own

    function = f"functional.{'add_' * adds}{name}"
    dim = None if dims[-1] == x.dim() - 1 else dims[0]
    given = {key: value for key, value in options.items() if value != Options._field_defaults[key]}
    ours = public_call(function, x, *residuals, shape, *parameters, 1e-5, dim=dim, **given)
    return Contest(ours, stock, (x, *residuals, *parameters), formula, bounds, gradient_bounds)


_PARAMETERS = {"weight": Role.PER_POSITION, "bias": Role.PER_POSITION}
_NAMES = ("layer_norm", "rms_norm")

FAMILY = Family(
    [
        *(
            Operator(
                name,
                {"input": Role.FULL} | _PARAMETERS,
                [Role.FULL],
                formula=partial(_formula, name),
                onnx=partial(_onnx, name),
                differentiable_samples=[
                    lambda: (leaf(2, 3, 4), [-1], leaf(4), leaf(4), 1e-2),
                    lambda: (leaf(2, 3, 2), [1], leaf(2, 3, 1), leaf(2, 3, 1), 1e-2, "silu", 1.0),
                    lambda: (
                        leaf(3, 2, 2).mT,
                        [1, 2],
                        None,
                        leaf(2, 2),
                        1e-2,
                        "leaky_relu",
                        0.0,
                        0.2,
                    ),
                ],
                samples=[lambda: (leaf(2, 4, dtype=torch.half), [1], leaf(4, dtype=torch.float32))],
            )
            for name in _NAMES
        ),
        *(
            Operator(
                "add_" + name,
                {"input": Role.FULL, "residual": Role.FULL} | _PARAMETERS,
                [Role.FULL] * 2,
                formula=partial(_after_sum, _formula, name),
                onnx=partial(_after_sum, _onnx, name),
                differentiable_samples=[
                    lambda: (leaf(2, 4), leaf(2, 4), [1], leaf(4), leaf(4), 1e-2),
                    lambda: (leaf(2, 3, 2).detach(), leaf(2, 3, 2), [1], None, None, 1e-2, "gelu"),
                ],
            )
            for name in _NAMES
        ),
        Operator(
            "_layer_norm_backward",
            dict.fromkeys(["input", "grad_output", "grad_sum"], Role.FULL) | _PARAMETERS,
            [Role.FULL, *_PARAMETERS.values()],
            samples=[
                lambda: (
                    *(leaf(2, 4, 3), leaf(2, 4, 3), leaf(2, 4, 3), [1], leaf(4), leaf(4)),
                    *(1e-5, "silu", 1.0, 0.01, True, [True, True, True]),
                )
            ],
        ),
    ],
    contests={
        **{name: partial(_contest, name) for name in _NAMES},
        **{"add_" + name: partial(_contest, name, adds=True) for name in _NAMES},
        "rms_norm_silu": partial(_contest, "rms_norm", activation="silu"),
        "ada_layer_norm": partial(_contest, "layer_norm", adaptive=True),
    },
    self_check=[
        ("layer_norm", "layer_norm", (512, 768), (1,)),
        ("layer_norm of channels", "layer_norm", (2, 96, 56, 56), (1,)),
        ("rms_norm", "rms_norm", (256, 2048), (1,)),
        ("residual + rms_norm", "add_rms_norm", (256, 2048), (1,)),
    ],
)
