"""Fast, accurate norms, softmax, losses, sampling and reductions for PyTorch.

Importing the package registers the operators as ``torch.ops.normops.*``, their rules for DTensor,
and the "normops" backend of ``torch.compile``.
"""

from torch_normops import export, functional, nn, random
from torch_normops._counts import CallCounts, count_calls
from torch_normops._fallback import strict
from torch_normops._import_hooks import import_after as _import_after
from torch_normops._override import override
from torch_normops._patch import PatchReport, patch, unpatch

__version__ = "0.2.0"
__all__ = [
    "CallCounts",
    "PatchReport",
    "count_calls",
    "export",
    "functional",
    "nn",
    "override",
    "patch",
    "random",
    "strict",
    "unpatch",
]

_import_after("torch.distributed.tensor", "torch_normops._dtensor.dispatch")
_import_after("torch._dynamo", "torch_normops._backend")
