"""Log-probabilities, their entropy and the losses, without a copy of the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from torch_normops import _pytorch
from torch_normops._dims import Dims, as_list, ascending, integer
from torch_normops._fallback import allow_fallback, falls_back, goes_first
from torch_normops._layout import surely
from torch_normops._library import direct
from torch_normops._logits import LineResults, Loss, log_probs_formula
from torch_normops._onnx import is_exporting_to_onnx
from torch_normops.functional._extrema import merge_keywords
from torch_normops.functional._losses import (
    as_classes,
    check_class_weights,
    check_scale,
    checked_reduction,
    in_loss_dtype,
    is_autocast,
    on_mesh_of,
)
from torch_normops.functional._subclasses import beneath_subclass
from torch_normops.functional._tracing import as_leaf, call_operator, has_proxy


class LogProbs(NamedTuple):
    """The result of ``log_probs``."""

    log_prob: Tensor
    logsumexp: Tensor
    entropy: Tensor | None


def logsumexp(
    input: Tensor, dim: Dims | None = None, keepdim: bool | None = None, **keywords: Any
) -> Tensor:
    """``torch.logsumexp``. A masked element has a gradient of 0, even if all are masked.

    >>> logsumexp(torch.zeros(70000, dtype=torch.float16), 0)
    tensor(11.1562, dtype=torch.float16)
    """
    given: dict[str, Any] = {"dim": dim, "keepdim": keepdim}
    given = {name: value for name, value in given.items() if value is not None}
    merge_keywords("logsumexp", given, keywords)
    if isinstance(input, Proxy):
        return as_leaf(logsumexp, input, **given)
    dim, keepdim = given.get("dim"), given.get("keepdim", False)
    if dim is None or not isinstance(keepdim, bool) or not set(given) <= {"dim", "keepdim", "out"}:
        raise TypeError(f"logsumexp takes dim, keepdim and out, but got {given}")
    if given.get("out") is not None:
        allow_fallback("logsumexp", "out=")
    elif goes_first(input):
        drop_ins = {_pytorch.logsumexp: logsumexp}
        return beneath_subclass("logsumexp", drop_ins, _pytorch.logsumexp, input, dim, keepdim)
    elif not falls_back("logsumexp", input) and not is_exporting_to_onnx():
        dims = as_list("logsumexp", dim)
        result = _measure(input, None, dims).logsumexp
        for kept in ascending("logsumexp", dims, input.dim()) if keepdim and input.dim() else ():
            result = result.unsqueeze(kept)
        return result if input.is_cuda and is_autocast(input) else result.to(input.dtype)
    return _pytorch.logsumexp(input, **given)


def log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    dim: int = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
) -> LogProbs:
    """Each position's log-probability of its target, logsumexp and, if asked, entropy.

    They are those of ``softcap * tanh(logits / softcap) / temperature``, in float32 or float64.

    >>> log_probs(torch.zeros(2, 4), torch.tensor([3, -100]), entropy=True).entropy
    tensor([1.3863, 0.0000])
    """
    options = temperature, softcap, ignore_index, entropy
    if has_proxy(logits, target):
        names = "temperature", "softcap", "ignore_index", "entropy"
        leaf = as_leaf(log_probs, logits, target, dim=dim, **dict(zip(names, options, strict=True)))
        return LogProbs(leaf[0], leaf[1], leaf[2] if entropy else None)
    check_scale("log_probs", temperature, softcap, ignore_index)
    dims = [integer("log_probs", "dim", dim)]
    target = on_mesh_of(logits, as_classes("log_probs", target))
    # PyTorch has no such function to show to a subclass, which so gets the operator.
    if not goes_first(logits) and falls_back("log_probs", logits):
        return LogProbs(*log_probs_formula(logits, target, dims, *options)[:3])
    return LogProbs(*_measure(logits, target, dims, *options)[:3])


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """``F.cross_entropy`` of ``input.to(dtype)``, which for float32 is never built.

    >>> cross_entropy(torch.zeros(3, 8).bfloat16(), torch.tensor([0, 5, -100]), dtype=torch.float32)
    tensor(2.0794)
    """
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    if softcap is not None or type(ignore_index) is not int:
        check_scale("cross_entropy", 1.0, softcap, ignore_index)
    if is_dynamo_compiling() or not (
        direct.is_plain(input) and direct.are_plain_indices(target) and weight is None and not dtype
    ):
        rest = target, weight, None, ignore_index, None, reduction, label_smoothing
        if (loss_elsewhere := _without_kernel(input, rest, softcap, dtype)) is not None:
            return loss_elsewhere

    reduction = checked_reduction("cross_entropy", reduction, label_smoothing)
    dim = min(1, input.dim() - 1)
    target = _as_targets_of(input, on_mesh_of(input, as_classes("cross_entropy", target)))
    weight = on_mesh_of(input, weight)
    if dtype is not None and (dtype != torch.float32 or input.dtype == torch.float64):
        input = input.to(dtype)
    loss = Loss(target, input.size(dim), weight, ignore_index, label_smoothing, reduction)
    check_class_weights("cross_entropy", loss)
    total = (True, weight) if label_smoothing else (False, None)
    results = _measure(input, target, [dim], 1.0, softcap, ignore_index, False, *total)
    return in_loss_dtype(loss.of(results.log_prob, results.total), input, dtype)


def _measure(
    logits: Tensor,
    target: Tensor | None,
    dims: list[int] | None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    total: bool = False,
    weight: Tensor | None = None,
) -> LineResults:
    arguments = logits, target, dims, temperature, softcap, ignore_index, entropy, total, weight
    results = None if is_dynamo_compiling() else direct.log_probs(*arguments)
    return LineResults(*(call_operator("log_probs", *arguments) if results is None else results))


def _without_kernel(
    input: Tensor, rest: tuple[Any, ...], softcap: float | None, dtype: torch.dtype | None
) -> Any:
    """The loss, if FX, a subclass or PyTorch is to give it. ``rest`` are PyTorch's arguments."""
    if has_proxy(input, *rest[:2]):
        return as_leaf(cross_entropy, input, *rest, softcap=softcap, dtype=dtype)
    if any(map(goes_first, (input, *rest[:2]))):
        drop_ins = {_pytorch.cross_entropy: cross_entropy}
        logits = _prepared(input, softcap, dtype)
        return beneath_subclass("cross_entropy", drop_ins, _pytorch.cross_entropy, logits, *rest)
    # ONNX's own node silently leaves out any smoothing.
    if _leaves_to_pytorch(input, rest[0], dtype) or (is_exporting_to_onnx() and not rest[-1]):
        return _pytorch.cross_entropy(_prepared(input, softcap, dtype), *rest)
    return None


def _leaves_to_pytorch(input: Tensor, target: Tensor, dtype: torch.dtype | None) -> bool:
    if falls_back("cross_entropy", input) or (dtype and falls_back("cross_entropy", input, dtype)):
        return True
    if isinstance(target, Tensor) and target.is_floating_point():
        allow_fallback("cross_entropy", "probabilities as the target")
        return True
    return False


def _prepared(input: Tensor, softcap: float | None, dtype: torch.dtype | None) -> Tensor:
    """For PyTorch's function, which has neither option."""
    logits = input if dtype is None else input.to(dtype)
    if softcap is None:
        return logits
    return torch.where(logits == -torch.inf, logits, (logits / softcap).tanh() * softcap)


def _as_targets_of(input: Tensor, target: Tensor) -> Tensor:
    if input.dim() == 0:
        raise IndexError("cross_entropy: input must have a dim of classes, but has rank 0")
    if input.dim() == 1:
        return target.squeeze(0) if target.dim() == 1 else target
    if target.dim() == 0 or surely(target.size(0) != input.size(0)):
        raise ValueError(
            f"cross_entropy: target must have the batch size of input, {input.size(0)}, "
            f"but has shape {list(target.shape)}"
        )
    return target
