"""Importing this module registers the loops as operators, so that no tracer unrolls them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops._library import ops
from torch_normops._linear.head import Gradients, Head
from torch_normops._linear.sums import Sums

_library = torch.library.Library("normops", "FRAGMENT")
KERNELS: dict[str, Callable[..., Any]] = {}  # by name. DTensor gives them another `head_from`.
_HEAD = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, "
    "float temperature=1.0, float? softcap=None, int ignore_index=-100, bool entropy=False, "
    "bool total=False, Tensor? weight=None"
)
_DEFAULTS = 1.0, None, -100, False, False, None
_RESULTS = "Tensor log_prob, Tensor logsumexp, Tensor entropy, Tensor total"


def _checked(head_from: Callable[..., Head], *arguments: Any) -> Head:
    """The dispatcher leaves out trailing arguments that have their defaults."""
    head = head_from(*arguments, *_DEFAULTS[len(arguments) - 4 :])
    input, matrix, bias = head.input, head.linear_weight, head.linear_bias
    prefix = "normops::linear_log_probs:"
    if input.dim() != 2 or matrix.dim() != 2 or input.size(1) != matrix.size(1):
        raise RuntimeError(
            f"{prefix} input and linear_weight must be [positions, width] and [classes, width], "
            f"but have shapes {list(input.shape)} and {list(matrix.shape)}"
        )
    if bias is not None and bias.shape != matrix.shape[:1]:
        raise RuntimeError(
            f"{prefix} linear_bias must have shape {[matrix.size(0)]}, but got {list(bias.shape)}"
        )
    others = {"linear_weight": matrix, "linear_bias": bias, "target": head.target}
    for name, tensor in (others | {"weight": head.weight}).items():
        if tensor is not None and tensor.device != input.device:
            raise RuntimeError(f"{prefix} {name} must be on {input.device}, not {tensor.device}")
        if tensor is not None and name.startswith("linear") and tensor.dtype != input.dtype:
            raise RuntimeError(f"{prefix} {name} must be {input.dtype}, but got {tensor.dtype}")
    # The rest is what `log_probs` checks, which it can do without data.
    logits = torch.empty(input.size(0), matrix.size(0), dtype=input.dtype, device="meta")
    target, weight = (
        t if t is None else torch.empty_like(t, device="meta") for t in (head.target, head.weight)
    )
    options = head.temperature, head.softcap, head.ignore_index, head.entropy, head.total
    ops.log_probs.default(logits, target, [1], *options, weight)
    return head


def _forward(has_data: bool, head_from: Callable[..., Head], *arguments: Any) -> tuple[Any, ...]:
    head = _checked(head_from, *arguments)
    return tuple(head.forward() if has_data else head.no_results())


def _backward(has_data: bool, head_from: Callable[..., Head], *arguments: Any) -> tuple[Any, ...]:
    grads, wanted, head = arguments[:4], arguments[4], _checked(head_from, *arguments[5:])
    if has_data:
        results, gradients = head.backward(grads, wanted)
    else:
        results, gradients = head.no_results(), head.no_gradients(wanted)
    absent = None, None
    return *results, *(gradients.input or absent), *(gradients.weight or absent), *gradients[2:]


def gradients_in(results: Sequence[Any]) -> Gradients:
    """From the last six results of ``_linear_log_probs_backward``."""
    input, weight = (None if p[0] is None else Sums(*p) for p in (results[-6:-4], results[-4:-2]))
    return Gradients(input, weight, *results[-2:])


def _define(name: str, schema: str, kernel: Any) -> None:
    def run(*arguments: Any, head_from: Callable[..., Head] = Head) -> tuple[Tensor, ...]:
        with torch._C._DisableAutocast():
            return kernel(True, head_from, *arguments)

    KERNELS[name] = run
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    for device in ("CPU", "CUDA"):
        _library.impl(name, run, device)
    torch.library.register_fake(
        f"normops::{name}", lambda *arguments: kernel(False, Head, *arguments), lib=_library
    )


_define("linear_log_probs", f"({_HEAD}) -> ({_RESULTS})", _forward)
_define(
    "_linear_log_probs_backward",
    "(Tensor? grad_log_prob, Tensor? grad_logsumexp, Tensor? grad_entropy, Tensor? grad_total, "
    f"bool[3] wanted, {_HEAD}) -> ({_RESULTS}, Tensor input_high, Tensor input_low, "
    "Tensor weight_high, Tensor weight_low, Tensor grad_bias, Tensor unit)",
    _backward,
)
_library.impl("_linear_log_probs_backward", torch.library.fallthrough_kernel, "Autograd")
