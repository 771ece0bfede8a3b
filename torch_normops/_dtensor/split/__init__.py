"""The operators for lines that are split between ranks, by name.

Each takes the ``SplitLines``, and then its operator's arguments for this rank's shard, by keyword.
It returns the operator's results for that shard. None may branch on values, which a tracer lacks.
"""

from collections.abc import Callable
from typing import Any

from torch_normops._dtensor.split import extrema, l2_normalize, norms, softmax, variance

SPLIT_OPERATORS: dict[str, Callable[..., Any]] = {
    name: function
    for family in (extrema, l2_normalize, norms, softmax, variance)
    for name, function in family.SPLIT_OPERATORS.items()
}
