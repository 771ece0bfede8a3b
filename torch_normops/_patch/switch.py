"""What ``patch`` leaves on a module."""

import copy
import operator
import weakref
from types import MethodType
from typing import Any, NamedTuple

from torch.nn import Module

from torch_normops._journal import Journal

_ATTRIBUTE = "_normops_switch"
_METHODS = (
    *("forward", "__reduce_ex__", "_replicate_for_data_parallel", "__prepare_scriptable__"),
    *("_loss_function", "_get_logits_processor"),
)


class LanguageParts(NamedTuple):
    """What is switched in a language model."""

    loss: bool = False
    head: str | None = None  # the child whose logits training does without
    sampling: bool = False


class Switch:
    """Stands for the module as the ``self`` of the methods that ``patch`` binds on it.

    Bound to the module itself, they would form a cycle, and ``del model`` would free no memory
    until the garbage collector ran.
    """

    # Kept here, since the Dynamo of torch 2.11 cannot follow it from a bound method's closure.
    replacement: Any = None  # for the forward, which a language model may keep
    language = LanguageParts()

    def __init__(self, module: Module) -> None:
        self.is_on = True
        self.journal = Journal()
        self.class_forward = type(module).forward
        self._class = type(module)
        self._attributes = attributes = vars(module)

        # Uses no globals, which are gone by the time that a model dies at exit.
        def break_cycle(_: object, names: tuple[str, ...] = (_ATTRIBUTE, *_METHODS)) -> None:
            for name in names:
                attributes.pop(name, None)

        self._module = weakref.ref(module, break_cycle)
        attributes[_ATTRIBUTE] = self

    def module(self) -> Module:
        """A stand-in if the module is gone, since a method that is kept must go on working."""
        module = self._module()
        return self.unswitched_twin() if module is None else module

    def unswitched_twin(self) -> Module:
        """Shares the module's parameters, children and hooks."""
        module = self._module()
        cls = self._class if module is None else type(module)
        twin = object.__new__(cls)
        vars(twin).update(self._attributes if module is None else vars(module))
        remove_switch(vars(twin))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Switch":
        twin = copy.deepcopy(self.module(), memo)
        switch = switch_of(twin) or Switch(twin)
        switch.is_on = switch.is_on and switch_of(self.module()) is not None
        switch.replacement, switch.language = self.replacement, self.language
        return switch

    def __reduce__(self) -> tuple[Any, ...]:
        """As the module, so that a pickled method is looked up there, like any other."""
        return operator.getitem, ((self.module(),), 0)


def switch_of(module: Module) -> Switch | None:
    return module.__dict__.get(_ATTRIBUTE)


def is_ours(method: object) -> bool:
    return isinstance(method, MethodType) and isinstance(method.__self__, Switch)


def remove_switch(attributes: dict[str, Any]) -> None:
    """Takes the switch and its methods out of a module's ``__dict__``."""
    attributes.pop(_ATTRIBUTE, None)
    for name in _METHODS:
        if is_ours(attributes.get(name)):
            attributes.pop(name, None)
