"""Reads from the source of a ``forward`` which child's output goes to which, and nowhere else."""

import ast
import copy
import functools
import inspect
import textwrap
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from torch_normops._patch.reach import nested_code

Question = tuple[str, str | None]  # whether this attribute has this value
Answers = dict[Question, bool | None]
# For each child, those that take its output in turn.
Chains = dict[str, tuple[str, ...]]

_NEEDS_THE_MODULE = {"super", "locals", "vars", "eval", "exec"}
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)


class Source(NamedTuple):
    definition: ast.FunctionDef
    questions: tuple[Question, ...]  # that its branches ask about the module


@functools.cache
def read(code: CodeType) -> Source | None:
    """None without its true source, or unless ``self`` serves only to read attributes."""
    try:
        if not _is_as_in_its_file(code):
            return None
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError, tokenize.TokenError):
        return None
    if not isinstance(definition, ast.FunctionDef) or code.co_varnames[:1] != ("self",):
        return None
    nodes = list(ast.walk(definition))
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    reads = [name for node in nodes if (name := _attribute(node) or _looked_up(node))]
    if names.count("self") != len(reads) or _NEEDS_THE_MODULE & set(names):
        return None
    if any(name.startswith("__") for name in reads):
        return None
    tests = (_question(node.test) for node in nodes if isinstance(node, ast.If))
    return Source(definition, tuple(dict.fromkeys(test[0] for test in tests if test)))


def _is_as_in_its_file(code: CodeType) -> bool:
    """The file may have been edited since it was imported."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were shown at the import
        whole = compile("".join(inspect.findsource(code)[0]), "", "exec", dont_inherit=True)
    return code in nested_code(whole)


def chains(source: Source, answers: Answers) -> Chains:
    """Has only children that are called and tested, since a view stands in for nothing more."""
    definition = _Pruner(answers).visit(copy.deepcopy(source.definition))
    flow, found = _Flow(definition), defaultdict(list)
    escaped = set()
    for node in ast.walk(definition):
        if name := _attribute(node) or _looked_up(node):
            user = flow.parents[node]
            if isinstance(user, ast.Call) and user.func is node and _callee(user):
                found[name].append(tuple(flow.takers(user)))
            elif not _leaves_the_output_alone(node, user):
                escaped.add(name)
    shared = {name: _common_start(ways) for name, ways in found.items() if name not in escaped}
    return {name: chain for name, chain in shared.items() if chain and chain[0] not in escaped}


class _Pruner(ast.NodeTransformer):
    """Drops the branches that this module does not take."""

    def __init__(self, answers: Answers) -> None:
        self._answers = answers

    def visit_If(self, node: ast.If) -> ast.If | list[ast.stmt]:
        self.generic_visit(node)
        test = _question(node.test)
        if test is None or (answer := self._answers[test[0]]) is None:
            return node
        return node.body if answer == test[1] else node.orelse


class _Flow:
    def __init__(self, definition: ast.FunctionDef) -> None:
        nodes = list(ast.walk(definition))
        self._definition = definition
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        # Variables that other code can read at any moment.
        watchers = (n for n in nodes[1:] if isinstance(n, (*_DEFERRED, ast.Try)))
        self._exposed = {n.id for w in watchers for n in ast.walk(w) if isinstance(n, ast.Name)}
        for node in nodes:
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self._exposed.update(node.names)

    def takers(self, call: ast.AST) -> Iterator[str]:
        """The children that alone get the call's result, then that one's result, and so on."""
        user = self.parents[call]
        if variable := _assigned(user):
            use = self._only_use(variable, user)
            if use is None:
                return
            call, user = use, self.parents[use]
        if (name := _callee(user)) and user.args[0] is call:  # type: ignore[attr-defined]
            yield name
            yield from self.takers(user)

    def _only_use(self, variable: str, assignment: ast.AST) -> ast.AST | None:
        """In the next statement, which must also be the end of that value."""
        after = self._next(assignment)
        if variable in self._exposed or not isinstance(after, (ast.Assign, ast.Return)):
            return None
        uses = _loads(variable, after)
        is_the_end = (
            isinstance(after, ast.Return)
            or _assigned(after) == variable
            or _loads(variable, self._definition) == uses
        )
        return uses[0] if len(uses) == 1 and is_the_end and self._runs_once(uses[0]) else None

    def _runs_once(self, node: ast.AST) -> bool:
        """Within its statement, unlike a part of a comprehension."""
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
            if hasattr(node, "generators"):
                return False
        return True

    def _next(self, statement: ast.AST) -> ast.AST | None:
        parent = self.parents[statement]
        for block in (getattr(parent, "body", []), getattr(parent, "orelse", [])):
            if statement in block[:-1]:
                return block[block.index(statement) + 1]
        return self._next(parent) if isinstance(parent, ast.If) else None


def _attribute(node: ast.AST) -> str | None:
    """The name in ``self.name``, where that is read."""
    match node:
        case ast.Attribute(ast.Name("self"), name, ast.Load()):
            return name
    return None


def _looked_up(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Name("hasattr" | "getattr"), [ast.Name("self"), ast.Constant(name), *_]):
            return str(name)
    return None


def _callee(node: ast.AST) -> str | None:
    """The name in ``self.name(x)``."""
    match node:
        case ast.Call(function, [argument], []) if not isinstance(argument, ast.Starred):
            return _attribute(function)
    return None


def _leaves_the_output_alone(attribute: ast.AST, user: ast.AST) -> bool:
    """A test of whether the child is there, or a call with more arguments, which is not fused."""
    match user:
        case ast.If(test) if test is attribute:
            return True
        case ast.Compare(_, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            return True
        case ast.Call(function, [first, second, *_]) if function is attribute:
            return not isinstance(first, ast.Starred) and not isinstance(second, ast.Starred)
    return False


def _question(test: ast.expr) -> tuple[Question, bool] | None:
    """With the answer that makes the test true."""
    match test:
        case ast.Compare(left, [ast.Is() | ast.IsNot() as relation], [ast.Constant(None)]):
            value = None
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as relation], [ast.Constant(str(value))]):
            pass
        case _:
            return None
    name = _attribute(left)
    return None if name is None else ((name, value), isinstance(relation, (ast.Is, ast.Eq)))


def _assigned(statement: ast.AST) -> str | None:
    match statement:
        case ast.Assign([ast.Name(variable)]):
            return variable
    return None


def _loads(variable: str, tree: ast.AST) -> list[ast.AST]:
    """``x += 1`` reads ``x`` too."""
    nodes = list(ast.walk(tree))
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    names = (node for node in nodes if isinstance(node, ast.Name) and node.id == variable)
    return [name for name in names if isinstance(name.ctx, ast.Load) or name in updated]


def _common_start(ways: list[tuple[str, ...]]) -> tuple[str, ...]:
    steps = list(zip(*ways, strict=False))
    length = next((i for i, step in enumerate(steps) if len(set(step)) > 1), len(steps))
    return ways[0][:length]
