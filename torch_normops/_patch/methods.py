"""Binds our methods on a module, and takes them off again. Its class is never touched."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn, SupportsIndex, cast

from torch.fx import Proxy
from torch.nn import Module

from torch_normops._patch import forwards, language, library_hooks, probe
from torch_normops._patch.layers import Norm
from torch_normops._patch.switch import LanguageParts, Switch, is_ours, remove_switch, switch_of
from torch_normops._patch.traits import ABSENT, Settings, Shapes

Forward = Callable[..., Any]
_PICKLE_FORMAT = 1


def switch_on(module: Module, replacement: Forward) -> None:
    """Does nothing to a module whose ``forward`` we cannot get beneath."""
    if not library_hooks.is_replaceable(module):
        return
    cls = type(module)
    forward = _forward(cls.__name__, cls.forward, forwards.softmax_of(cls))
    switch = _attached(module)
    switch.class_forward, switch.replacement = cls.forward, replacement
    holder, key = library_hooks.innermost_forward(module)
    holder[key] = MethodType(forward, switch)


def switch_language_on(module: Module, parts: LanguageParts) -> None:
    """A method that someone else has bound on the instance stays."""
    if not any(parts):
        return
    switch = _attached(module)
    switch.language = parts
    for name, method in language.methods_for(parts).items():
        if name not in vars(module) or is_ours(vars(module)[name]):
            vars(module)[name] = MethodType(method, switch)
    if parts.head is not None and (replacement := language.head.for_class(type(module))):
        switch_on(module, replacement)


def _attached(module: Module) -> Switch:
    switch = switch_of(module) or Switch(module)
    switch.is_on = True
    for method in (__reduce_ex__, _replicate_for_data_parallel, __prepare_scriptable__):
        vars(module)[method.__name__] = MethodType(method, switch)
    return switch


def switch_off(module: Module) -> None:
    if switch := switch_of(module):
        # From here on, our forward calls the class's, also for those who have kept it.
        switch.is_on, switch.language = False, LanguageParts()
        switch.journal.when_idle(functools.partial(_remove, switch))


def _remove(switch: Switch) -> None:
    module = switch.module()
    if switch.is_on or switch_of(module) is not switch:
        return  # patched again in the meantime
    remove_switch(vars(module))
    holder, key = library_hooks.innermost_forward(module)
    if is_ours(holder.get(key)):
        holder[key] = MethodType(type(module).forward, module)


# Cached so that modules of a kind share compiled code, but not by class: a parametrization makes a
# class for each module, which would keep that module alive.
@functools.cache
def _forward(class_name: str, class_forward: Forward, softmax: str | None) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Some libraries wrap `forward.__func__`, and bind the result to the module.
        module, switch = (self.module(), self) if type(self) is Switch else (self, switch_of(self))
        if switch is None:
            return class_forward(module, *args, **kwargs)
        is_symbolic = len(args) > 0 and isinstance(args[0], Proxy)
        if not is_symbolic and switch.journal.decide(forwards.runs_ours, module, switch, softmax):
            return switch.replacement(module, switch.journal, *args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    # Dynamo counts recompilations, and sizes that vary, by code object and its name.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_of_{class_name}")
    functools.update_wrapper(forward, class_forward)
    forward.__name__ = "forward"
    return forward


# The next two give a copy of the module a switch of its own, where it would share the original's.
def __reduce_ex__(self: Switch, protocol: SupportsIndex) -> tuple[Any, ...]:
    reduced = cast(tuple[Any, ...], self.unswitched_twin().__reduce_ex__(protocol))
    create, arguments, *state = reduced
    if not self.is_on:
        return reduced
    if isinstance(self.replacement, Norm) and (traits := self.replacement.traits):
        return unpickle_probed, (create, arguments, traits.settings, traits.shapes), *state
    if self.replacement is not None and self.language.head is None:
        create, arguments = unpickle, (_PICKLE_FORMAT, create, arguments)
    if any(self.language):
        create, arguments = unpickle_language, (create, arguments, *self.language)
    return create, arguments, *state


def _replicate_for_data_parallel(self: Switch) -> Module:
    replica = self.unswitched_twin()._replicate_for_data_parallel()
    if self.is_on and self.replacement and type(replica).forward is self.class_forward:
        switch_on(replica, self.replacement)
    switch_language_on(replica, self.language)
    return replica


def __prepare_scriptable__(self: Switch) -> NoReturn:
    raise RuntimeError(
        "torch.jit.script cannot compile a patched model. Call torch_normops.unpatch first, or "
        "build the model from torch_normops.nn modules"
    )


def unpickle(version: int, create: Callable[..., Module], arguments: tuple[Any, ...]) -> Module:
    """Pickles name this function, so its import path and its arguments must never change."""
    if version != _PICKLE_FORMAT:
        raise RuntimeError(
            f"this patched model was pickled in format {version}, but this release of "
            f"torch_normops reads format {_PICKLE_FORMAT}. Upgrade it"
        )
    module = create(*arguments)
    if replacement := forwards.for_class(type(module)):
        switch_on(module, replacement)
    return module


def unpickle_probed(
    create: Callable[..., Module], arguments: tuple[Any, ...], settings: Settings, shapes: Shapes
) -> Module:
    """Likewise. It probes anew, since the class may be that of another release of its library."""
    module = create(*arguments)
    present = {name: value for name, value in settings.items() if value is not ABSENT}
    if isinstance(norm := probe.recognize(type(module), present, shapes), Norm):
        switch_on(module, norm)
    return module


def unpickle_language(
    create: Callable[..., Module],
    arguments: tuple[Any, ...],
    loss: bool,
    head: str | None,
    sampling: bool,
) -> Module:
    """Likewise. With an unknown version of transformers, these parts stay stock."""
    module = create(*arguments)
    if language.library.why_unknown() is None:
        switch_language_on(module, LanguageParts(loss, head, sampling))
    return module


for _function in (unpickle, unpickle_probed, unpickle_language):
    _function.__module__ = "torch_normops._patch.classes"
