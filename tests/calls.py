"""The descriptions' sample calls, for the tests that cover every operator."""

import pytest
import torch
from support import ops
from torch.utils._pytree import tree_leaves

from torch_normops import functional
from torch_normops._ops import OPERATORS

DIFFERENTIABLE = [(op.name, s) for op in OPERATORS.values() for s in op.differentiable_samples]
ALL_CALLS = DIFFERENTIABLE + [(op.name, s) for op in OPERATORS.values() for s in op.samples]


def split(name, arguments):
    """A sample's arguments, as the positional and the keyword-only ones."""
    pairs = list(zip(OPERATORS[name].op._schema.arguments, arguments, strict=False))
    keywords = {argument.name: value for argument, value in pairs if argument.kwarg_only}
    return tuple(value for argument, value in pairs if not argument.kwarg_only), keywords


def caller(name, function=None):
    """The operator, or a function like it, taking a sample's arguments as they come."""

    def call(*arguments):
        args, kwargs = split(name, arguments)
        return (function or OPERATORS[name].op)(*args, **kwargs)

    return call


def floating(results):
    """Those that take a gradient. The two that follow the log-probabilities do not."""
    leaves = tree_leaves(results)
    leaves = leaves[:4] if len(leaves) == 6 else leaves
    return [result for result in leaves if result is not None and result.is_floating_point()]


def joined(results):
    return torch.cat([result.flatten() for result in results])


def beside_its_formula(name, make_arguments):
    arguments = make_arguments()
    leaves = {i: a for i, a in enumerate(arguments) if getattr(a, "requires_grad", False)}

    def of_one_vector(function):
        def call(x):
            parts = dict(zip(leaves, x.split([a.numel() for a in leaves.values()]), strict=True))
            given = [parts[i].view(a.shape) if i in parts else a for i, a in enumerate(arguments)]
            return joined(floating(caller(name, function)(*given)))

        return call

    x = joined(leaves.values()).detach()
    return x, of_one_vector(OPERATORS[name].op), of_one_vector(OPERATORS[name].formula)


_group_norm = OPERATORS["group_norm"].formula
# These leave some results without a gradient, or use the input twice.
PARTLY_USED = {
    "group_norm alone": (
        lambda x: ops.group_norm(x, 2, activation="silu")[0],
        lambda x: _group_norm(x, 2, activation="silu")[0],
    ),
    "mean alone": (lambda x: ops.group_norm(x, 2)[1], lambda x: _group_norm(x, 2)[1]),
    "max and min": (lambda x: functional.max(x) * functional.min(x), lambda x: x.max() * x.min()),
}
# Each makes a tensor, a function of it, and the same function in ATen ops.
PAIRS = [
    *(pytest.param(lambda c=call: beside_its_formula(*c), id=call[0]) for call in DIFFERENTIABLE),
    *(
        pytest.param(lambda p=pair: (torch.randn(2, 4, 3, dtype=torch.float64), *p), id=name)
        for name, pair in PARTLY_USED.items()
    ),
]
