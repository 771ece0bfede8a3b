"""What a module's behaviour can depend on: its settings, its tensors' shapes and its class."""

from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

ABSENT = ...  # which no module has as a setting, and which survives pickling
_PLAIN = (bool, int, float, str, type(None), torch.dtype)

Settings = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
Member = tuple[Any, str, Any]  # an owner, the name of an attribute of it, and the value


def own_attribute(module: nn.Module, name: str) -> Any:
    """Unlike ``getattr``, it runs no code, such as a parametrization's."""
    if name in module.__dict__:
        return module.__dict__[name]
    if name in module._parameters:
        return module._parameters[name]
    if name in module._buffers:
        return module._buffers[name]
    return module._modules.get(name, ABSENT)


def is_plain(value: object) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(type(item) in _PLAIN for item in value)  # type: ignore[attr-defined]
    return type(value) in _PLAIN


def describe(module: nn.Module) -> tuple[Settings, Shapes]:
    """The attributes that are no tensors, and the shapes of the others. No element is read."""
    attributes = {**module._modules, **module._buffers, **module._parameters, **vars(module)}
    shapes = {
        name: tuple(value.shape)
        for name, value in attributes.items()
        if isinstance(value, Tensor)
        and value.is_floating_point()
        and not nn.parameter.is_lazy(value)
    }
    return {name: value for name, value in attributes.items() if name not in shapes}, shapes


def members(cls: type[nn.Module]) -> dict[str, Any]:
    """The methods and constants that the class and its bases bring to a call."""
    return {
        name: getattr(cls, name)
        for base in cls.__mro__
        if base not in nn.Module.__mro__
        for name in vars(base)
        if not (name.startswith("__") or hasattr(nn.Module, name))
        if type(getattr(cls, name, ABSENT)) in (FunctionType, *_PLAIN)
    }


@dataclass(frozen=True)
class Traits:
    """All that a probe's verdict rests on. It holds for any module that has the same."""

    settings: Settings
    shapes: Shapes
    members: dict[str, Any]  # as the module's class has them, which may be swapped for another
    reached: tuple[Member, ...]  # the code that `forward` leads to, and its variables

    def are_among(self, cls: type, settings: Settings, shapes: Shapes) -> bool:
        return (
            all(_same(settings.get(name, ABSENT), own) for name, own in self.settings.items())
            and all(shapes.get(name) == own for name, own in self.shapes.items())
            and not self.settings.keys() & shapes.keys()
            and self._is_code_unchanged(cls)
        )

    def hold_for(self, module: nn.Module) -> bool:
        """Asked on each call, since a program may change an eps or a weight after ``patch``."""
        for name, value in self.settings.items():
            if value is ABSENT and torch.compiler.is_dynamo_compiling():
                getattr(module, name, None)  # Dynamo guards on this, and not on a missing key
            if not _same(own_attribute(module, name), value):
                return False
        for name, shape in self.shapes.items():
            tensor = own_attribute(module, name)
            if not isinstance(tensor, Tensor) or is_other_shape(tensor.shape, shape):
                return False
        return self._is_code_unchanged(type(module))

    def _is_code_unchanged(self, cls: type) -> bool:
        for name, value in self.members.items():
            if getattr(cls, name, ABSENT) is not value:
                return False
        return all(getattr(owner, name, ABSENT) is value for owner, name, value in self.reached)


def is_other_shape(shape: Any, expected: tuple[int, ...]) -> bool:
    """``torch.jit.trace`` makes tensors of sizes, and warns if they are compared."""
    return not torch.jit.is_tracing() and shape != expected  # type: ignore[attr-defined, no-untyped-call]


def _same(value: Any, known: Any) -> bool:
    if known is ABSENT or known is None:
        return value is known
    return type(value) is type(known) and value == known
