"""The operators for lines that are split between ranks, by name.

Each takes the ``SplitLines``, and then its operator's arguments for this rank's shard, by keyword.
It returns the operator's results for that shard. None may branch on values, which a tracer lacks,
and an empty shard must take part in the same collectives as the others.
"""

from collections.abc import Callable
from typing import Any

from torch_normops._dtensor.split import (
    extrema,
    head,
    l2_normalize,
    log_probs,
    norms,
    softmax,
    variance,
)

SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    name: function
    for family in (extrema, head, l2_normalize, log_probs, norms, softmax, variance)
    for name, function in family.SPLIT_OPERATORS.items()
}
