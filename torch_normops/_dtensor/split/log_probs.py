"""Log-probabilities of logits whose classes are split between ranks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops._dtensor.shards import local_indices
from torch_normops._dtensor.split.lines import SplitLines
from torch_normops._dtensor.split.normalizer import merge_normalizers
from torch_normops._dtensor.split.ranks import Ranks
from torch_normops._library import ops
from torch_normops._logits import LineResults

IGNORED = -2  # among a rank's own targets, where -1 is another rank's class


@torch.library.custom_op("normops_dtensor::checked_targets", mutates_args=())
def checked_targets(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Hands the kernel one whole line, with the first wrong target if there is one to refuse."""
    if target.numel() > 0:
        flat = target.flatten()
        is_wrong = ((flat < 0) | (flat >= classes)) & (flat != ignore_index)
        suspect = flat[is_wrong.byte().argmax(0, keepdim=True)]
        line = target.new_zeros(1, classes, dtype=torch.float32)
        ops.log_probs(line, suspect, [1], 1.0, None, ignore_index)
    return target.clone()


checked_targets.register_fake(lambda target, *_: torch.empty_like(target))


def own_targets(lines: SplitLines, target: Tensor, ignore_index: int) -> Tensor:
    own = local_indices(lines.whole, lines.dims[0], target)
    return own.masked_fill(target == ignore_index, IGNORED)


def measure(
    ranks: Ranks,
    logits: Tensor,
    target: Tensor | None,
    dims: Sequence[int],
    temperature: float,
    softcap: float | None,
    entropy: bool,
    total: bool,
    weight: Tensor | None,
) -> LineResults:
    """The results for whole lines, from this rank's classes and its own targets."""
    has_classes = all(logits.size(dim) > 0 for dim in dims)
    stand_in = target.masked_fill(target == -1, 0) if target is not None and has_classes else None
    options = temperature, softcap, IGNORED, entropy, total, weight
    own = LineResults(*ops.log_probs(logits, stand_in, dims, *options))
    whole = merge_normalizers(ranks, own.maximum, own.log_sum, temperature, softcap)

    # Each log-probability is the part's own plus its share. A masked part's own are NaN.
    share, is_masked = whole.log_share, own.maximum == -math.inf
    picked = spread = summed = None
    if target is not None:
        picked = share + (own.log_prob.masked_fill(is_masked, 0) if has_classes else 0)
        picked = picked.masked_fill(target < 0, 0)
    if entropy:
        spread = share.exp() * (own.entropy - share.clamp_min(-1e4))
        spread = spread.where(~is_masked, own.entropy)
    if total:
        weights = own_weights(logits.size(dims[0]), weight)
        summed = own.total.masked_fill(is_masked, 0) + (share * weights if has_classes else 0)
    picked, spread, summed = ranks.added(picked, spread, summed)

    def finished(result: Tensor) -> Tensor:
        result = result if target is None else result.masked_fill(target == IGNORED, 0)
        return result.to(own.maximum.dtype).contiguous()

    results = picked, whole.logsumexp, spread, summed, whole.maximum, whole.log_sum
    return LineResults(*(result if result is None else finished(result) for result in results))


def own_weights(classes: int, weight: Tensor | None) -> Any:
    """Their sum, in an order that the threads do not affect."""
    return classes if weight is None or classes == 0 else ops.var_mean(weight.double())[1] * classes


def _forward(
    lines: SplitLines,
    logits: Tensor,
    target: Tensor | None,
    dim: Any,
    ignore_index: int,
    **options: Any,
) -> LineResults:
    if target is not None:
        target = own_targets(
            lines, checked_targets(target, lines.count, ignore_index), ignore_index
        )
    return measure(lines.ranks, logits, target, lines.dims, **options)


def _backward(
    lines: SplitLines, target: Tensor | None, ignore_index: int, first_class: int, **given: Any
) -> Tensor:
    """It has the whole lines' results, and so needs nothing from other ranks."""
    if target is not None:
        target = own_targets(lines, target - first_class, ignore_index - first_class)
    return ops._log_probs_backward(target=target, ignore_index=IGNORED, **given)


SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    "log_probs": _forward,
    "_log_probs_backward": _backward,
}
