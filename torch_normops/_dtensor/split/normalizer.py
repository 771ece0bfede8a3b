"""The sum of a split line's exponentials, which log-softmax and the log-probabilities share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_normops._dtensor.split.ranks import Ranks
from torch_normops._library import ops
from torch_normops._logits import LineResults


class Normalizer(NamedTuple):
    """For each line, in float64. The first three are those of ``normops::log_probs``."""

    logsumexp: Tensor
    maximum: Tensor
    log_sum: Tensor
    log_share: Tensor  # of the probability, for this rank's part. NaN if the line has none.


def merge_normalizers(
    ranks: Ranks,
    maximum: Tensor,
    log_sum: Tensor,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> Normalizer:
    """From this rank's own. Added up beforehand, a large maximum would take the other's digits."""
    maximum, log_sum = maximum.double(), log_sum.double()
    maxima, log_sums = ranks.gathered(maximum, log_sum)
    largest = maxima.amax(-1)

    def below_largest(logits: Tensor, largest: Tensor) -> Tensor:
        """Once they are scaled. The kernel's form of the cap keeps a difference's digits."""
        pairs = torch.stack([logits, largest.expand_as(logits)], -1)
        first = torch.zeros_like(logits, dtype=torch.int64)
        pair = LineResults(*ops.log_probs(pairs, first, [-1], temperature, softcap))
        gap = (pair.log_prob + pair.log_sum).nan_to_num(-math.inf, neginf=-math.inf)
        return gap.where(logits != largest, 0)

    masses = below_largest(maxima, largest[..., None]) + log_sums
    merged = LineResults(*ops.log_probs(masses, None, [-1]))
    top = LineResults(
        *ops.log_probs(largest[..., None], None, [-1], temperature, softcap)
    ).logsumexp
    # In this order, a share of nearly 1 keeps its distance from that.
    log_share = (below_largest(maximum, largest) + log_sum - merged.maximum) - merged.log_sum
    whole = merged.logsumexp.where(largest != -math.inf, merged.logsumexp * 0)
    return Normalizer(top + whole, largest, whole, log_share + (top if softcap else largest) * 0)
