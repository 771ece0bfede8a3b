"""Importing this module registers the loops as operators, so that no tracer unrolls them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops._constants import never_compiled_alone
from torch_normops._linear.checks import check_call
from torch_normops._linear.head import Gradients, Head
from torch_normops._linear.sums import Sums

library = torch.library.Library("normops", "FRAGMENT")
KERNELS: dict[str, Callable[..., Any]] = {}  # by name. DTensor gives them another `head_from`.
_HEAD = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, "
    "float temperature=1.0, float? softcap=None, int ignore_index=-100, bool entropy=False, "
    "bool total=False, Tensor? weight=None"
)
_DEFAULTS = 1.0, None, -100, False, False, None
_RESULTS = "Tensor log_prob, Tensor logsumexp, Tensor entropy, Tensor total"


def with_defaults(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The dispatcher leaves out trailing arguments that have them."""
    return *arguments, *_DEFAULTS[len(arguments) - 4 :]


def _checked(
    op: str, has_data: bool, head_from: Callable[..., Head], grads: Sequence[Any], *arguments: Any
) -> Head:
    head = head_from(*with_defaults(arguments))
    check_call(op, head, grads, has_data)
    return head


def _forward(has_data: bool, head_from: Callable[..., Head], *arguments: Any) -> tuple[Any, ...]:
    head = _checked("linear_log_probs", has_data, head_from, [None] * 4, *arguments)
    return tuple(head.forward() if has_data else head.no_results())


def _backward(has_data: bool, head_from: Callable[..., Head], *arguments: Any) -> tuple[Any, ...]:
    grads, wanted = arguments[:4], arguments[4]
    head = _checked("_linear_log_probs_backward", has_data, head_from, grads, *arguments[5:])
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
    @never_compiled_alone
    def run(*arguments: Any, head_from: Callable[..., Head] = Head) -> tuple[Tensor, ...]:
        with torch.no_grad(), torch._C._DisableAutocast():
            return kernel(True, head_from, *arguments)

    KERNELS[name] = run
    library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    for device in ("CPU", "CUDA"):
        library.impl(name, run, device)
    torch.library.register_fake(
        f"normops::{name}", lambda *arguments: kernel(False, Head, *arguments), lib=library
    )


_define("linear_log_probs", f"({_HEAD}) -> ({_RESULTS})", _forward)
_define(
    "_linear_log_probs_backward",
    "(Tensor? grad_log_prob, Tensor? grad_logsumexp, Tensor? grad_entropy, Tensor? grad_total, "
    f"bool[3] wanted, {_HEAD}) -> ({_RESULTS}, Tensor input_high, Tensor input_low, "
    "Tensor weight_high, Tensor weight_low, Tensor grad_bias, Tensor unit)",
    _backward,
)
library.impl("_linear_log_probs_backward", torch.library.fallthrough_kernel, "Autograd")
