"""Reads from a foreign norm's bytecode what running it would not show."""

import dis
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from torch_normops._patch.traits import Member, is_plain

_TRUSTED_PACKAGES = ("builtins", "math", "typing", "torch", "einops")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL")
# What can differ from call to call in more ways than a probe tries.
_UNTRIED = {
    *("shape", "size", "numel", "nelement", "len", "stride", "tolist"),
    *("device", "get_device", "is_cuda", "is_cpu", "is_meta", "requires_grad", "grad_fn"),
    *("is_grad_enabled", "is_inference_mode_enabled", "is_compiling", "is_tracing"),
}
# With these, arithmetic can have a threshold as a branch does.
_STEP_FUNCTIONS = {"min", "max", "abs", "int", "bool", "round", "floor", "ceil", "divmod"}
_STEP_OPERATORS = re.compile(r"COMPARE_OP|CONTAINS_OP|FLOOR_DIVIDE|MODULO|RSHIFT|_OP (//|%|>>)")


class Reach:
    """The code of ``forward`` and of all that it names in turn, and the variables on the way."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self.names: set[str] = set()
        self.members: list[Member] = []
        self._bases = [base for base in cls.__mro__ if base not in nn.Module.__mro__]
        self._code: list[CodeType] = []
        self._objects: list[str] = []  # variables that can change without being assigned
        self._follow("forward", cls.forward, set())

    def obstacle(self) -> str | None:
        if any(map(_has_side_effects, self._code)):
            return "its forward has side effects"
        if self._objects:
            return f"it depends on the variable {self._objects[0]}"
        if self.names & {"__dict__", "vars"}:
            return "it reads its attributes as a dict"
        if imported := [name for code in self._code for name in _untrusted_imports(code)]:
            return f"it imports {imported[0]}"
        branches = self.names & _STEP_FUNCTIONS or any(map(_branches_on_the_call, self._code))
        if branches and self.names & _UNTRIED:
            return "it may branch on sizes, the device or the grad mode"
        return None

    def _follow(self, name: str, value: Any, names: set[str]) -> None:
        """``names`` are those that the code at hand may look up in the value."""
        if isinstance(value, FunctionType):
            self._read(value)
        elif isinstance(value, property):
            self._follow(name, value.fget, names)
        elif hasattr(type(value), "__func__") or hasattr(type(value), "cache_info"):
            self._follow(name, getattr(value, "__func__", None) or value.__wrapped__, names)
        elif isinstance(value, (ModuleType, type)):
            for inner in sorted(names & vars(value).keys()):
                self._variable(value, inner, names - {inner})
        elif not inspect.isbuiltin(value):
            self._objects.append(name)

    def _variable(self, owner: Any, name: str, names: set[str]) -> None:
        value = vars(owner)[name]
        if _is_trusted(value) and owner not in self._bases:
            return
        if getattr(owner, name) is value:
            self.members.append((owner, name, value))
        if type(value) is list or not is_plain(value):
            self._follow(name, value, names)

    def _read(self, function: FunctionType) -> None:
        if (member := (function, "__code__", function.__code__)) in self.members:
            return
        self.members.append(member)  # which a notebook's autoreload replaces
        code = list(nested_code(function.__code__))
        names = {name for part in code for name in part.co_names}
        self._code += code
        self.names |= names
        for base in self._bases:
            for name in sorted(names & vars(base).keys()):
                self._variable(base, name, names)
        self._read_variables(function, code, names)

    def _read_variables(
        self, function: FunctionType, code: list[CodeType], names: set[str]
    ) -> None:
        if hasattr(function, "__wrapped__"):
            self._follow(function.__name__, function.__wrapped__, names)
        home = function.__globals__.get("__name__", "")
        if _is_in_a_trusted_package(home):
            return
        module = sys.modules.get(home)
        steps = (step for part in code for step in dis.get_instructions(part))
        loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        for name in sorted(loaded & function.__globals__.keys()):
            if getattr(module, "__dict__", None) is function.__globals__:
                self._variable(module, name, names)
            elif not _is_trusted(value := function.__globals__[name]):
                self._follow(name, value, names)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if cell == CellType():  # an empty one would raise
                self._objects.append(name)
            elif name != "__class__" and not _is_trusted(cell.cell_contents):
                self._follow(name, cell.cell_contents, names)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _is_trusted(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return _is_in_a_trusted_package(value.__name__)
    is_code = inspect.isroutine(value) or isinstance(value, type)
    return is_code and _is_in_a_trusted_package(getattr(value, "__module__", None))


def _is_in_a_trusted_package(module: str | None) -> bool:
    return str(module).partition(".")[0] in _TRUSTED_PACKAGES


def _untrusted_imports(code: CodeType) -> Iterator[str]:
    """What they bring in cannot be followed. One of a package that is not installed never runs."""
    steps = list(dis.get_instructions(code))
    for level, step in zip(steps, steps[2:], strict=False):  # which is 0 unless it is relative
        if step.opname == "IMPORT_NAME" and not _is_in_a_trusted_package(step.argval):
            package = step.argval.partition(".")[0]
            if level.argval or package in sys.modules or importlib.util.find_spec(package):
                yield step.argval or "from its package"


def _has_side_effects(code: CodeType) -> bool:
    """Whether it stores outside itself, draws from Python's generator, or drops a call's result."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PRECALL"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        ends_a_with = before.opname == "DUP_TOP" or before.argrepr == "None"
        if (
            step.opname in _STORES
            or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
            or (step.opname.startswith("CALL") and after.opname == "POP_TOP" and not ends_a_with)
        ):
            return True
    return "random" in code.co_names


def _branches_on_the_call(code: CodeType) -> bool:
    """Whether a condition or a step takes in more than constants and attributes of ``self``."""
    is_settled = True
    for step in dis.get_instructions(code):
        is_branch = "JUMP" in step.opname and "_IF_" in step.opname
        if (
            is_branch or _STEP_OPERATORS.search(f"{step.opname} {step.argrepr}")
        ) and not is_settled:
            return True
        if any(word in step.opname for word in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            is_settled = is_settled and step.argval == "self"
        elif any(word in step.opname for word in ("STORE", "JUMP", "RETURN")):
            is_settled = True
        elif step.opcode in dis.hasname and step.argval in _UNTRIED:
            is_settled = False
    return False
