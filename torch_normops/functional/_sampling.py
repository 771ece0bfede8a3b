"""Filtering logits, and drawing tokens from them, without sorting."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from torch_normops._fallback import falls_back, goes_first
from torch_normops._fill import is_dtensor
from torch_normops._onnx import is_exporting_to_onnx
from torch_normops._selection import filter_logits_formula, sample_formula
from torch_normops.functional._losses import on_mesh_of
from torch_normops.functional._tracing import as_leaf, call_operator, has_proxy
from torch_normops.random import key_counter, queue_copy

_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def filter_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """The logits over the temperature, with -inf for those that the filters drop, in that order.

    Each setting is a number, or a tensor with a value for each row. Ties stay or go together.

    >>> filter_logits(torch.tensor([1.0, 3.0, 2.0, 0.0]), temperature=0.5, top_k=2)
    tensor([-inf, 6., 4., -inf])
    """
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    if has_proxy(logits, *settings.values()):
        return as_leaf(filter_logits, logits, **settings)
    arguments: list[Any] = [logits, [-1], *_filters("filter_logits", logits, settings)]
    if not goes_first(logits) and falls_back("filter_logits", logits):
        return filter_logits_formula(*arguments)
    return call_operator("filter_logits", *arguments)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: Sequence[int] | Tensor | None = None,
    step: int = 0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An index for each row, drawn from the softmax of ``filter_logits``.

    ``seed`` is two integers, or an int64 tensor with a seed for each row. Each ``step`` then draws
    anew. Without a seed, the rows' seeds come from ``generator``, or from PyTorch's default one.

    >>> sample(torch.tensor([[0.0, 9.0, 1.0], [5.0, 0.0, 1.0]]), top_p=0.9)
    tensor([1, 0])
    """
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    if has_proxy(logits, seed, step, *settings.values()):
        return as_leaf(sample, logits, **settings, seed=seed, step=step, generator=generator)
    if is_exporting_to_onnx():
        raise NotImplementedError("torch_normops: sample has no ONNX form. Export filter_logits")
    filters = _filters("sample", logits, settings)
    arguments: list[Any] = [logits, _seeds_for(logits, seed, generator), step, [-1], *filters]
    if not goes_first(logits) and falls_back("sample", logits):
        return sample_formula(*arguments)
    return call_operator("sample", *arguments)


def _filters(function: str, logits: Tensor, settings: dict[str, Any]) -> list[Any]:
    """The operators' four numbers, and then their four tensors."""
    if not isinstance(logits, Tensor):
        raise TypeError(f"{function}: logits must be a Tensor, but got {type(logits).__name__}")
    numbers: list[Any] = []
    by_row: list[Any] = []
    for name, value in settings.items():
        if isinstance(value, Tensor):
            numbers.append(_DEFAULTS[name])
            by_row.append(_for_each_row(function, name, value, logits))
            continue
        kinds: Any = (int, Integral) if name == "top_k" else (float, int, Real)
        if not isinstance(value, kinds) or isinstance(value, bool):
            kind = "an int" if name == "top_k" else "a number"
            raise TypeError(f"{function}: {name} must be {kind} or a tensor, but got {value!r}")
        numbers.append(min(int(value), 2**62) if name == "top_k" else float(value))
        by_row.append(None)
    return numbers + by_row


def _for_each_row(function: str, name: str, values: Tensor, logits: Tensor) -> Tensor:
    rows = logits.shape[:-1]
    if values.shape not in (rows, (*rows, 1), ()):
        raise RuntimeError(
            f"{function}: {name} must have a value for each row, as {list(rows)}, "
            f"but has shape {list(values.shape)}"
        )
    values = queue_copy(values, logits.device)
    return on_mesh_of(logits, values.expand(rows) if values.dim() == 0 else values.reshape(rows))


def _seeds_for(
    logits: Tensor, seed: Sequence[int] | Tensor | None, generator: torch.Generator | None
) -> Tensor:
    rows, device = logits.shape[:-1], logits.device
    if seed is None:
        source = device if generator is None else generator.device
        options: dict[str, Any] = {} if generator is None else {"generator": generator}
        seed = queue_copy(torch.randint(2**63 - 1, rows, device=source, **options), device)
        if is_dtensor(logits):
            from torch_normops._dtensor.shards import from_first_rank

            seed = from_first_rank(seed, logits)
    elif generator is not None:
        raise ValueError("sample: pass either seed or generator, but got both")
    elif not isinstance(seed, Tensor):
        key = key_counter(seed, device)[0]
        seed = (torch.arange(math.prod(rows), device=device) + key).view(rows)
    if seed.dim() == 0 and len(rows) > 0:  # which would give all rows the same noise
        raise RuntimeError(f"sample: seed must have a value for each row, as {list(rows)}")
    return _for_each_row("sample", "seed", seed, logits)
