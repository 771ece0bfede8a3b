"""Recognizes a foreign norm by what it computes, on a stand-in for the module."""

import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_normops._fallback import KERNEL_DTYPES
from torch_normops._patch.formula import LAYOUTS, Behaviour, Formula, ResultDtypes
from torch_normops._patch.layers import Norm, why_wrapped
from torch_normops._patch.reach import Reach
from torch_normops._patch.stand_in import Arithmetic, StandIn, Unsuitable
from torch_normops._patch.traits import Settings, Shapes, Traits
from torch_normops._torch_build import RELEASE

_FUNCTIONS = ("layer_norm", "rms_norm", "normalize")
_RANKS = range(1, 6)
_OTHER_SIZES = ((2, 3, 2, 2), (1, 1, 1, 1), (3, 2, 3, 2))
_ANY_WIDTH = (24, 35)
_LARGEST = 2**16  # elements in a parameter, which keeps a probe within a second or so
# Close enough together that any eps meets a scale at which its place in the formula matters.
_SCALES = (1.0, 1e-3, 1e-6, 1e-9, 1e-12, 1e8)
_TOLERANCE = 1e-5  # of the largest result, in float32
# What autocast runs in float32 on CUDA, of the functions that a norm is made of.
_WIDENED_ON_CUDA = {
    *("layer_norm", "normalize", "norm", "linalg_norm", "linalg_vector_norm", "sum"),
    *("pow", "__pow__", "square", "rsqrt", "reciprocal", "__rdiv__", "__rtruediv__"),
    *(("rms_norm",) if RELEASE >= (2, 12) else ()),
}


class _Trial(NamedTuple):
    input: Tensor
    output: Tensor
    record: Arithmetic


def recognize(cls: type[nn.Module], settings: Settings, shapes: Shapes) -> Norm | str:
    """How to run a module of this description, or why it must be left."""
    arguments = list(inspect.signature(cls.forward).parameters.values())[1:]
    if [argument.kind for argument in arguments] != [inspect.Parameter.POSITIONAL_OR_KEYWORD]:
        return "it takes other arguments than one tensor"
    if "parametrizations" in settings:
        return "it is parametrized"
    verdicts = _verdicts_on(cast(Any, cls), cls.forward)
    for traits, verdict in verdicts:
        if traits.are_among(cls, settings, shapes):
            return (isinstance(verdict, Norm) and why_wrapped(verdict.functions)) or verdict
    reach = Reach(cls)
    functions = tuple(name for name in _FUNCTIONS if name in reach.names)
    if reason := reach.obstacle() or why_wrapped(functions):
        return reason
    if any(math.prod(shape) > _LARGEST for shape in shapes.values()):
        return "its parameters are too large to probe"
    try:
        # A new thread has none of the caller's modes, tracers, hooks or autocast.
        with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
            warnings.simplefilter("ignore")
            stand_in = thread.submit(StandIn, cls, settings, shapes).result()
            behaviour = thread.submit(_behaviour, stand_in).result()
        traits = stand_in.traits(reach.members)
    except Unsuitable as refusal:
        return str(refusal)
    verdict = "it matches none of our formulas"
    if behaviour is not None:
        verdict = Norm(behaviour.run, functions, arguments[0].name, traits)
    verdicts.append((traits, verdict))
    return verdict


@functools.lru_cache(256)
def _verdicts_on(cls: Any, forward: object) -> list[tuple[Traits, Norm | str]]:
    return []


def _behaviour(stand_in: StandIn) -> Behaviour | None:
    for shape in _possible_shapes(stand_in):
        found = {rank: _formula_of_rank(stand_in, shape, rank) for rank in _RANKS}
        if formulas := {rank: formula for rank, formula in found.items() if formula}:
            rank, formula = next(iter(formulas.items()))
            plain, on_cuda, on_cpu = (
                _result_dtypes(stand_in, formula, rank, device) for device in (None, "cuda", "cpu")
            )
            if on_cpu != plain:  # it asks about autocast itself, perhaps for its dtype too
                on_cuda = on_cpu = {}
            return Behaviour(formulas, plain, on_cuda, on_cpu)
    return None


def _possible_shapes(stand_in: StandIn) -> list[tuple[int, ...] | None]:
    """A norm without parameters takes any width, or has its own among its settings."""
    if stand_in.shapes:
        return [*dict.fromkeys(map(_without_ones, stand_in.shapes.values()))]
    sizes = [(v,) if type(v) is int else v for v in stand_in.settings.values()]
    shapes = [tuple(s) for s in sizes if isinstance(s, (tuple, list)) and s]
    return [None, *(s for s in shapes if all(type(n) is int and 1 < n <= _LARGEST for n in s))]


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _formula_of_rank(stand_in: StandIn, shape: tuple[int, ...] | None, rank: int) -> Formula | None:
    last = rank - (1 if shape is None else len(shape))
    if last < 0 or shape == ():
        return None
    dims = {last, min(last, 1)}
    found = [formula for dim in dims if (formula := _formula_at(stand_in, shape, rank, dim))]
    # With two, it picks the dim by the input's sizes, and we cannot tell how it breaks a tie.
    return found[0] if len(found) == 1 else None


def _formula_at(
    stand_in: StandIn, shape: tuple[int, ...] | None, rank: int, dim: int
) -> Formula | None:
    candidates: list[Formula] = []
    for turn, scale in enumerate(_SCALES):
        input = scale * _input(stand_in, shape, rank, dim, turn)
        trial = _try(stand_in, input, torch.float32, training=turn % 2 == 1)
        if trial is None or trial.output.dtype != torch.float32:
            return None
        left = candidates or _candidates(stand_in, shape, dim, trial)
        candidates = [
            formula for formula in left if _agrees(stand_in, formula, trial, torch.float32)
        ]
        if not candidates:
            return None
    return _with_layout(stand_in, candidates[0], input)


def _input(
    stand_in: StandIn, shape: tuple[int, ...] | None, rank: int, dim: int, turn: int = 0
) -> Tensor:
    """With a mean of 1, which tells a centred norm from one that is not."""
    own = shape or (_ANY_WIDTH[turn % 2],)
    others = _OTHER_SIZES[turn % 3][: rank - len(own)]
    return 1 + stand_in.random((*others[:dim], *own, *others[dim:]))


def _try(
    stand_in: StandIn, input: Tensor, dtype: torch.dtype, training: bool = False
) -> _Trial | None:
    """None if the class refuses the input, or gives anything but a tensor like it."""
    with suppress(Exception):
        output, record = stand_in.call(stand_in.module(dtype, training), input)
        if type(output) is Tensor and output.shape == input.shape:
            return _Trial(input, output, record)
    return None


def _candidates(
    stand_in: StandIn, shape: tuple[int, ...] | None, dim: int, trial: _Trial
) -> Iterator[Formula]:
    """eps and the gain need not be attributes, so they come from the operators' arguments."""
    names = sorted(stand_in.names_read & stand_in.shapes.keys())
    if len(names) > 2 or any(_without_ones(stand_in.shapes[name]) != shape for name in names):
        return
    record, count = trial.record, 1 if shape is None else len(shape)
    has_rows = count > 1 and dim + count == trial.input.dim()
    small = [constant for constant in record.constants if 0 < constant < 0.5]
    functions, gains = ["rms_norm", "layer_norm"], [1.0]
    if clamps := sum(name.startswith("clamp") for name in record.operators):
        if clamps > 1 or "linalg_vector_norm" not in record.operators or count > 1:
            return
        functions, gains = ["normalize"], [1.0, *record.constants]
    for function, is_per_row, eps, roles, offset, gain in itertools.product(
        functions,
        [False, True] if has_rows else [False],
        small or [0.0],
        itertools.permutations(names),
        [0.0, 1.0] if names else [0.0],
        gains,
    ):
        weight, bias = (*roles, None, None)[:2]
        yield Formula(function, dim, shape, is_per_row, eps, weight, bias, offset, gain)


def _ours(stand_in: StandIn, formula: Formula, trial: _Trial, dtype: torch.dtype) -> Tensor:
    parameters = formula.parameters(stand_in.module(dtype))
    return formula.compute(trial.input, *parameters, trial.output.dtype)


def _agrees(stand_in: StandIn, formula: Formula, trial: _Trial, dtype: torch.dtype) -> bool:
    if formula.eps and formula.eps not in trial.record.constants:
        return False  # as when it depends on the dtype
    coarsest = max(torch.finfo(d).eps for d in (trial.input.dtype, dtype, trial.output.dtype))
    error = (_ours(stand_in, formula, trial, dtype) - trial.output).abs().max()
    return bool(error <= max(_TOLERANCE, 4 * coarsest) * trial.output.abs().max())


def _with_layout(stand_in: StandIn, formula: Formula, input: Tensor) -> Formula | None:
    """A model may go on to view the result, so its strides must be the class's."""
    dims = list(range(input.dim()))
    orders = {tuple(dims), tuple(reversed(dims)), (*dims[:1], *dims[2:], *dims[1:2])}
    inputs = [torch.empty_permuted(input.shape, o, dtype=input.dtype).copy_(input) for o in orders]
    trials = [trial for x in inputs if (trial := _try(stand_in, x, torch.float32))]
    if not all(_agrees(stand_in, formula, trial, torch.float32) for trial in trials):
        return None
    for layout in LAYOUTS:
        candidate = replace(formula, layout=layout)
        results = ((_ours(stand_in, candidate, t, torch.float32), t.output) for t in trials)
        if all(ours.stride() == theirs.stride() for ours, theirs in results):
            return candidate
    return (
        formula
        if all(t.output.is_contiguous() for t in trials if t.input.is_contiguous())
        else None
    )


def _result_dtypes(
    stand_in: StandIn, formula: Formula, rank: int, autocast: str | None
) -> ResultDtypes:
    sample, dtypes = _input(stand_in, formula.shape, rank, formula.dim), {}
    usual = _try(stand_in, sample, torch.float32)
    constants = usual.record.constants if usual else set()

    def is_as_usual(trial: _Trial, held: torch.dtype) -> bool:
        """Rounding to 16 bits would hide the effect of another constant, such as a prescale."""
        return trial.record.constants <= constants and _agrees(stand_in, formula, trial, held)

    for given, held in itertools.product(KERNEL_DTYPES, repeat=2):
        if formula.weight is None and held != given:
            continue
        input = sample.to(given)
        with ExitStack() as stack:
            if autocast:
                stack.enter_context(torch.autocast("cpu", torch.bfloat16))
            if autocast == "cuda":
                stack.enter_context(_CudaAutocast())
            trials = [_try(stand_in, input, held, training) for training in (False, True)]
        found = {
            trial.output.dtype if trial and is_as_usual(trial, held) else None for trial in trials
        }
        if len(found) == 1 and (dtype := found.pop()) and dtype in KERNEL_DTYPES:
            dtypes[given, held] = dtype
    return dtypes


class _CudaAutocast(TorchFunctionMode):
    """Gives CPU tensors the dtypes that autocast would on CUDA, which a probe must not start."""

    def __enter__(self) -> "_CudaAutocast":
        torch.set_autocast_enabled("cuda", True)  # for the class to turn off
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        torch.set_autocast_enabled("cuda", False)
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_on = torch.is_autocast_enabled("cuda") and torch.is_autocast_enabled("cpu")
        if is_on and func.__name__ in _WIDENED_ON_CUDA:
            args, kwargs = map(_widened, args), {k: _widened(v) for k, v in kwargs.items()}
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.itemsize == 2 else value
