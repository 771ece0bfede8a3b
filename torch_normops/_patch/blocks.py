"""Modules whose ``forward`` passes a norm's output straight to an activation.

That very ``forward`` runs, on a view of the module in which the norm also activates.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torch_normops._constants import constant_when_compiled, never_compiled_alone
from torch_normops._journal import Journal
from torch_normops._patch import dataflow, pairs
from torch_normops._patch.traits import ABSENT, own_attribute

Forward = Callable[..., Any]
# One for all blocks, since a decorator may checkpoint the inner function, and so go on calling it
# after `unpatch`.
_journal = Journal()


def neighbours(module: nn.Module) -> list[tuple[Any, Any]]:
    """Each norm with the activation that alone takes its output."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    source = None if code is None else dataflow.read(code)
    found = [] if source is None else _pairs(module, code, source.questions)
    return [(getattr(module, norm), getattr(module, activation)) for norm, activation, *_ in found]


@dataclass(frozen=True)
class Block:
    """The replacement for such a ``forward``."""

    class_forward: Forward
    forward_on_a_view: Forward
    rebuild: Callable[[Forward], Forward | None]  # gave the second for the first

    def __call__(self, module: nn.Module, _: Journal, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(module).forward
        if forward is self.class_forward:
            return self.forward_on_a_view(module, *args, **kwargs)
        return (self.rebuild(forward) or forward)(module, *args, **kwargs)

    def serves(self, forward: Forward) -> bool:
        """Whether that only adds decorators, as in the subclass that FSDP2 gives a block."""
        if is_dynamo_compiling():
            return False
        return inspect.unwrap(forward) is inspect.unwrap(self.class_forward)


@functools.cache
def _fusing(forward: Any) -> Forward | None:
    return redecorated(forward, _on_a_view)


def for_class(
    cls: type[nn.Module], rebuild: Callable[[Forward], Forward | None] = _fusing
) -> Block | None:
    forward = rebuild(cls.forward)
    return None if forward is None else Block(cls.forward, forward, rebuild)


def redecorated(
    forward: Any, on_a_view: Callable[[FunctionType], Forward | None]
) -> Forward | None:
    """The same decorators, which get the module itself, around a call on a view."""
    if type(forward) is not FunctionType:
        return None
    if not hasattr(forward, "__wrapped__"):
        return on_a_view(forward)
    inner = redecorated(forward.__wrapped__, on_a_view)
    # A decorator that looks into the function's code would find ours.
    if inner is None or "__code__" in forward.__code__.co_names:
        return None
    return _around(inner, forward)


def _around(inner: Forward, decorated: Any) -> Forward | None:
    """A copy of a decorator's function that calls ``inner``, if it has its own in a closure."""
    cells = decorated.__closure__ or ()
    holding = [_holds(cell, decorated.__wrapped__) for cell in cells]
    if not any(holding):
        return None
    closure = tuple(CellType(inner) if h else cell for cell, h in zip(cells, holding, strict=True))
    twin = FunctionType(
        decorated.__code__, decorated.__globals__, None, decorated.__defaults__, closure
    )
    twin.__kwdefaults__ = decorated.__kwdefaults__
    return functools.update_wrapper(twin, inner)


def _holds(cell: CellType, function: Forward) -> bool:
    return cell != CellType() and cell.cell_contents is function  # an empty one would raise


def _on_a_view(function: FunctionType) -> Forward | None:
    code = function.__code__
    if (source := dataflow.read(code)) is None:
        return None
    questions = source.questions

    @functools.wraps(function)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if function.__code__ is not code:  # as after a notebook's autoreload
            return function(self, *args, **kwargs)
        return function(_FusingView(self, code, questions), *args, **kwargs)

    return forward


def _pairs(
    module: nn.Module, code: Any, questions: tuple[dataflow.Question, ...]
) -> list[tuple[str, ...]]:
    """The names of each norm, its activation, and the modules that then take the result."""
    answers = tuple(_answer(own_attribute(module, name), value) for name, value in questions)
    children = module._modules
    return [
        chain
        for chain in _chains(code, answers)
        if pairs.is_pair(children.get(chain[0]), children.get(chain[1]))
    ]


def _answer(attribute: Any, value: str | None) -> bool | None:
    if attribute is ABSENT:
        return None
    if value is None:
        return attribute is None
    return attribute == value if type(attribute) is str else None


@constant_when_compiled
def _chains(code: CodeType, answers: tuple[bool | None, ...]) -> tuple[tuple[str, ...], ...]:
    return _cached_chains(code, answers)


@functools.cache
def _cached_chains(code: CodeType, answers: tuple[bool | None, ...]) -> tuple[tuple[str, ...], ...]:
    source = dataflow.read(code)
    assert source is not None
    found = dataflow.chains(source, dict(zip(source.questions, answers, strict=True)))
    return tuple((name, *chain) for name, chain in found.items())


class _Activated:
    """Stands for a norm's output. It is no tensor, so any use but the activation fails loudly."""

    def __init__(self, output: Tensor) -> None:
        self.output = output


class _FusingView:
    """The block as its ``forward`` sees it for one call."""

    def __init__(
        self, module: nn.Module, code: CodeType, questions: tuple[dataflow.Question, ...]
    ) -> None:
        self._normops_parts = module, code, questions

    @never_compiled_alone
    def __getattr__(self, name: str) -> Any:
        module, code, questions = self._normops_parts
        children = module._modules
        # Looked up this late, since a method that the forward has called may have changed them.
        if pairs.may_be_in_a_pair(children.get(name)):
            for norm, activation, *rest in _pairs(module, code, questions):
                if name == norm:
                    followers = [children.get(follower) for follower in rest]
                    return _FusingNorm(children[norm], children[activation], followers)
                if name == activation:
                    return _Activation(children[activation])
        return getattr(module, name)


class _FusingNorm:
    """No ``partial``: a ``forward`` may test its truth, which torch 2.11 cannot trace for one."""

    def __init__(self, norm: Any, activation: Any, followers: list[Any]) -> None:
        self._parts = norm, activation, followers

    @never_compiled_alone
    def __call__(self, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        norm, activation, followers = self._parts
        # Decided here and not for the view, since a checkpoint may begin inside the forward.
        fusion = None if args or kwargs else _journal.decide(pairs.fusion, norm, activation)
        if fusion is None:
            return norm(input, *args, **kwargs)
        return _Activated(pairs.run_fused(norm, input, fusion, followers))


class _Activation:
    def __init__(self, module: Any) -> None:
        self._module = module

    @never_compiled_alone
    def __call__(self, input: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, _Activated):
            return input.output
        return self._module(input, *args, **kwargs)  # the block may use it elsewhere too
