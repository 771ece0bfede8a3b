"""Drop-ins for functions of ``torch`` and ``torch.nn.functional``.

What has no kernel goes to stock PyTorch, or raises inside ``torch_normops.strict()``.
"""

from torch_normops import _vmap  # noqa: F401 (registers the rules)
from torch_normops.functional._extrema import (
    MinMax,
    amax,
    amin,
    aminmax,
    argmax,
    argmin,
    max,
    min,
    minmax,
)
from torch_normops.functional._group_norm import group_norm
from torch_normops.functional._instance_norm import instance_norm
from torch_normops.functional._l2_normalize import normalize
from torch_normops.functional._layer_norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from torch_normops.functional._softmax import log_softmax, softmax
from torch_normops.functional._variance import std, var, var_mean

__all__ = [
    "MinMax",
    "add_layer_norm",
    "add_rms_norm",
    "amax",
    "amin",
    "aminmax",
    "argmax",
    "argmin",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "max",
    "min",
    "minmax",
    "normalize",
    "rms_norm",
    "softmax",
    "std",
    "var",
    "var_mean",
]
