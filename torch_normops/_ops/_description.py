"""The terms in which an operator is described. Its schema says the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_normops._check.contest import Contest
from torch_normops._library import ops

Arguments = dict[str, Any]  # of one call, by name
Sample = Callable[[], tuple[Any, ...]]  # makes them in the schema's order, keyword-only ones too


class Lines(Enum):
    """How a call's elements are cut into lines, each of which is computed without the others."""

    DIMS = auto()  # along the dims that an argument names
    GROUPS = auto()  # of [N, C, *]: each sample's `num_groups` runs of channels, or its channels
    STREAM = auto()  # not at all: the result is one random stream
    WHOLE = auto()  # not at all: tensors that share no dims meet in products, or are written to


class Role(Enum):
    """What a tensor has a value for. A gradient has the role of what it is the gradient of."""

    FULL = auto()
    PER_LINE = auto()  # the reduced dims are gone, or 1 with `keepdim`. Of groups, [N, num_groups]
    PER_CHANNEL = auto()  # [C], or [N, C] for each sample
    PER_POSITION = auto()  # the reduced dims, or for each sample 1 in all other dims but the first
    PER_CLASS = auto()  # the reduced dim, and the same for all lines
    SEED = auto()


@dataclass(frozen=True)
class Operator:
    name: str
    tensors: Mapping[str, Role]  # by argument
    results: Sequence[Role]
    lines: Lines = Lines.DIMS
    dims: str = "dim"  # the argument that names them
    batched_as: str | None = None  # the operator for a batch of seeds, if this one takes none
    # In ATen ops, with the same edge cases and strides. Only a functional forward op has one.
    formula: Callable[..., Any] | None = None
    # In the ATen ops that become ONNX's native nodes, which leave the edge cases to the runtime.
    onnx: Callable[..., Any] | None = None
    # Small calls. Those in the first list are in float64, and have their derivatives checked too.
    differentiable_samples: Sequence[Sample] = ()
    samples: Sequence[Sample] = ()

    @property
    def op(self) -> OpOverload:
        return getattr(ops, self.name).default

    @property
    def leader(self) -> str:
        """The first of the tensors, whose dims and sharding the others follow."""
        return next(iter(self.tensors))

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        """With the defaults filled in."""
        defaults = {argument.name: argument.default_value for argument in self.op._schema.arguments}
        return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@dataclass(frozen=True)
class Family:
    operators: Sequence[Operator]
    # By the name that a workload gives. Each takes the input, and the dims or the group count.
    contests: Mapping[str, Callable[[Tensor, Sequence[int]], Contest]]
    self_check: Sequence[tuple[Any, ...]]  # the arguments of a Workload for each row


def has_sample_parameters(arguments: Arguments, rank: int) -> bool:
    """Whether a norm's weight and bias have more than ``rank`` dims, which shared ones have."""
    parameters = (arguments.get(name) for name in ("weight", "bias"))
    return any(parameter is not None and parameter.ndim > rank for parameter in parameters)


def leaf(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """A tensor for a sample."""
    return torch.randn(shape, dtype=dtype).requires_grad_()
