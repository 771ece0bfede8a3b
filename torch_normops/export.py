"""Takes the extension out of an exported program."""

from collections.abc import Callable
from typing import Any

from torch._ops import OperatorBase

from torch_normops._decompositions import DECOMPOSITIONS
from torch_normops._library import ops

__all__ = ["decompositions"]


def decompositions() -> dict[OperatorBase, Callable[..., Any]]:
    """A new table for ``ExportedProgram.run_decompositions``, from our operators to ATen's.

    >>> program = torch.export.export(torch_normops.nn.L2Normalize(), (torch.ones(2, 3),))
    >>> portable = program.run_decompositions(decompositions())
    >>> "normops." in program.graph_module.code, "normops." in portable.graph_module.code
    (True, False)
    """
    return {getattr(ops, name).default: function for name, function in DECOMPOSITIONS.items()}
