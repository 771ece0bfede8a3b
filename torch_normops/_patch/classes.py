"""The subclasses that ``patch`` gives to modules, and how their instances are pickled."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex, cast

from torch.nn import Module

from torch_normops._patch import forwards
from torch_normops._patch.pairs import is_switched, runs_ours

_PICKLE_FORMAT = 1


def switch(module: Module) -> None:
    """Does nothing to a module that is switched already, or whose class we have no forward for."""
    if not is_switched(module):
        module.__class__ = _replace_core(type(module), _switched_class)


def switch_back(module: Module) -> None:
    if is_switched(module):
        module.__class__ = _replace_core(type(module), _original_class)


def unpickle(version: int, create: Callable[..., Module], arguments: tuple[Any, ...]) -> Module:
    """Pickles name this function, so its import path and its arguments must never change."""
    if version != _PICKLE_FORMAT:
        raise RuntimeError(
            f"this patched model was pickled in format {version}, but this release of "
            f"torch_normops reads format {_PICKLE_FORMAT}. Upgrade it"
        )
    module = create(*arguments)
    switch(module)
    return module


def _switched_class(original: Any) -> type[Module]:
    return _subclass(original, original.forward)


@functools.cache
def _subclass(original: type[Module], stock_forward: Callable[..., Any]) -> type[Module]:
    replacement = forwards.replacement_for(original)
    if replacement is None:
        return original

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # A library's hook may have kept this method from before `unpatch`.
        return (replacement if runs_ours(self) else original.forward)(self, *args, **kwargs)

    # Dynamo counts recompilations, and sizes that vary, by code object and its name.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_of_{original.__name__}")
    functools.update_wrapper(forward, stock_forward)

    def reduce(self: Module, protocol: SupportsIndex) -> tuple[Any, ...]:
        create, arguments, *state = cast(tuple[Any, ...], original.__reduce_ex__(self, protocol))
        # A subclass that something else has since put on top of ours is kept.
        cls = type(self)
        arguments = tuple(_original_class(cls) if item is cls else item for item in arguments)
        return (unpickle, (_PICKLE_FORMAT, create, arguments), *state)

    # Libraries write a model's class name and module into its saved configuration.
    identity = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": _refuse_script,
    }
    marks = {
        "_normops_original": original,
        "_normops_replaced": stock_forward,
        "_normops_forward": forward,
    }
    return type(original.__name__, (original,), identity | methods | marks)


def _refuse_script(module: Module) -> NoReturn:
    raise RuntimeError(
        "torch.jit.script cannot compile a patched model. Call torch_normops.unpatch first, or "
        "build the model from torch_normops.nn modules"
    )


def _original_class(cls: type[Module]) -> type[Module]:
    return vars(cls).get("_normops_original", cls)


def _replace_core(
    cls: type[Module], replace: Callable[[type[Module]], type[Module]]
) -> type[Module]:
    """FSDP2 and parametrizations swap classes too, and count on theirs staying the outermost."""
    if not cls.__module__.startswith(("torch.distributed.", "torch.nn.utils.parametrize")):
        return replace(cls)
    *mixins, core = cls.__bases__
    # A forward there comes from the old core's __init_subclass__, and would lead back to it.
    members = {name: member for name, member in vars(cls).items() if name != "forward"}
    return type(cls.__name__, (*mixins, _replace_core(core, replace)), members)
