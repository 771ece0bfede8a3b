"""The switch for ``F.cross_entropy``, which ATen composes of a log-softmax and a gather."""

from typing import Any

from torch import Tensor

from torch_normops import functional
from torch_normops._library import direct
from torch_normops._override.bodies import PythonFunction, may_save_other_tensors
from torch_normops._recording import snapshot

_FUNCTION = PythonFunction("cross_entropy")


def install_switch() -> None:
    _FUNCTION.give_body(_body, _switch)


def _body(
    input: Any,
    target: Any,
    weight: Any,
    size_average: Any,
    ignore_index: Any,
    reduce: Any,
    reduction: Any,
    label_smoothing: Any,
) -> Any:
    return _switch(
        input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    )


def _switch(input: Tensor, *rest: Any) -> Tensor:
    if not (may_save_other_tensors() and _suits(input, *rest)):
        return _FUNCTION.stock(input, *rest)
    return functional.cross_entropy(snapshot(input), *rest)


def _suits(input: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> bool:
    """PyTorch gets whatever it would refuse though the drop-in takes it, or treats specially."""
    size_average, ignore_index, reduce, reduction, smoothing = options
    return bool(
        direct.is_plain(input)
        and direct.are_plain_indices(target)
        and (weight is None or (direct.is_plain(weight) and weight.dtype == input.dtype))
        and input.dim() > 1
        and input.numel() > 0
        and (size_average, reduce) == (None, None)
        and reduction in ("none", "mean", "sum")
        and type(ignore_index) is int
        and type(smoothing) in (float, int)
        and 0 <= smoothing <= 1
    )
