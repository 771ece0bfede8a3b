"""Log-probabilities and cross-entropy of a linear layer, without ever holding its logits."""

from typing import Any

import torch
from torch import Tensor

from torch_normops._constants import is_exporting
from torch_normops._fallback import falls_back, goes_first
from torch_normops._library import ops
from torch_normops._linear.autograd import LinearLogProbs, LinearLoss, refuse_tangents
from torch_normops._logits import LineResults, Loss, linear_log_probs_formula
from torch_normops._recording import is_recorded
from torch_normops.functional._log_probs import LogProbs
from torch_normops.functional._losses import (
    as_classes,
    check_class_weights,
    check_scale,
    checked_reduction,
    in_loss_dtype,
    is_autocast,
    on_mesh_of,
)
from torch_normops.functional._tracing import as_leaf, call_operator, has_proxy


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
) -> LogProbs:
    """``log_probs`` of ``F.linear(input, linear_weight, linear_bias)``, in bounded memory.

    >>> linear_log_probs(torch.ones(2, 3), torch.zeros(4, 3), torch.tensor([1, -100])).log_prob
    tensor([-1.3863,  0.0000])
    """
    options: dict[str, Any] = {
        "temperature": temperature,
        "softcap": softcap,
        "ignore_index": ignore_index,
        "entropy": entropy,
    }
    if has_proxy(input, linear_weight, target, linear_bias):
        leaf = as_leaf(
            linear_log_probs, input, linear_weight, target, linear_bias=linear_bias, **options
        )
        return LogProbs(leaf[0], leaf[1], leaf[2] if entropy else None)
    check_scale("linear_log_probs", temperature, softcap, ignore_index)
    tensors = _operands("linear_log_probs", input, linear_weight, linear_bias, target)
    has_kernel = _has_kernel("linear_log_probs", tensors)
    results = _measure(has_kernel, *tensors, *options.values(), False, None)
    return LogProbs._make(r if r is None else r.view(target.shape) for r in results[:3])


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Cross-entropy of ``F.linear(input, linear_weight, linear_bias)``, in bounded memory.

    The classes are the last dim. ``dtype`` is that of the loss.

    >>> linear_cross_entropy(torch.ones(2, 5, 3), torch.zeros(8, 3), torch.zeros(2, 5).long())
    tensor(2.0794)
    """
    name = "linear_cross_entropy"
    if has_proxy(input, linear_weight, target, linear_bias, weight):
        return as_leaf(
            linear_cross_entropy,
            *(input, linear_weight, target),
            linear_bias=linear_bias,
            weight=weight,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            temperature=temperature,
            softcap=softcap,
            dtype=dtype,
        )
    check_scale(name, temperature, softcap, ignore_index)
    reduction = checked_reduction(name, reduction, label_smoothing)
    if dtype is not None and not dtype.is_floating_point:
        raise RuntimeError(f"{name}: dtype must be a floating one, but got {dtype}")
    tensors = _operands(name, input, linear_weight, linear_bias, target)
    classes, weight = linear_weight.size(0), on_mesh_of(input, weight)
    loss = Loss(tensors[3], classes, weight, ignore_index, label_smoothing, reduction)
    check_class_weights(name, loss)
    total = (True, weight) if label_smoothing else (False, None)
    arguments = *tensors, temperature, softcap, ignore_index, False, *total
    has_kernel = _has_kernel(name, tensors)
    if has_kernel and reduction != "none" and _can_take_gradients_early(tensors):
        value = _with_gradients(loss, arguments)
    else:
        results = _measure(has_kernel, *arguments)
        value = loss.of(results.log_prob, results.total)
    value = value.view(target.shape) if reduction == "none" else value
    return in_loss_dtype(value, tensors[0], None) if dtype is None else value.to(dtype)


def _operands(
    function: str, input: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor
) -> tuple[Any, ...]:
    """With one dim of positions, and cast as autocast would for ``F.linear``."""
    target = on_mesh_of(input, as_classes(function, target))
    if input.dim() == 0 or matrix.dim() != 2 or target.shape != input.shape[:-1]:
        shapes = [list(tensor.shape) for tensor in (input, matrix, target)]
        raise RuntimeError(
            f"{function}: input, linear_weight and target must be [*, width], [classes, width] and "
            f"[*], but have shapes {shapes[0]}, {shapes[1]} and {shapes[2]}"
        )
    factors: list[Any] = [input.reshape(target.numel(), input.size(-1)), matrix, bias]
    if is_autocast(input):
        narrow = torch.get_autocast_dtype(input.device.type)
        factors = [t if t is None or t.dtype == torch.float64 else t.to(narrow) for t in factors]
    return *factors, target.reshape(-1)


def _has_kernel(function: str, tensors: tuple[Any, ...]) -> bool:
    factors = [tensor for tensor in tensors[:3] if tensor is not None]
    if any(not goes_first(tensor) and falls_back(function, tensor) for tensor in factors):
        return False
    refuse_tangents(*factors)
    return True


def _can_take_gradients_early(tensors: tuple[Any, ...]) -> bool:
    """A transform hides which tensors are trained, and these tracers lose an autograd function."""
    return (
        is_recorded(*tensors)
        and not torch._C._are_functorch_transforms_active()
        and not (is_exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]
    )


def _measure(has_kernel: bool, *arguments: Any) -> LineResults:
    if not has_kernel:
        return LineResults(*linear_log_probs_formula(*arguments))
    # Transforms refuse an operator's own derivatives, and Dynamo cannot batch an autograd function.
    if torch._C._are_functorch_transforms_active() and not torch.compiler.is_dynamo_compiling():
        return LineResults(*LinearLogProbs.apply(*arguments))  # type: ignore[no-untyped-call]
    return LineResults(*call_operator("linear_log_probs", *arguments))


def _with_gradients(loss: Loss, arguments: tuple[Any, ...]) -> Tensor:
    """Takes the gradients while each chunk of logits is at hand, which saves a product."""
    factors = arguments[:3]
    wanted = [tensor is not None and tensor.requires_grad for tensor in factors]
    with torch.no_grad():
        of_log_prob, of_total = loss.slopes(torch.promote_types(factors[0].dtype, torch.float32))
        results = ops._linear_log_probs_backward.default(
            of_log_prob, None, None, of_total, wanted, *arguments
        )
        value = loss.of(results[0], results[3])
    return LinearLoss.apply(value, *factors, *results[4:])  # type: ignore[no-untyped-call]
