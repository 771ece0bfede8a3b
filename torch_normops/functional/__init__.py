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
from torch_normops.functional._linear import linear_cross_entropy, linear_log_probs
from torch_normops.functional._log_probs import LogProbs, cross_entropy, log_probs, logsumexp
from torch_normops.functional._sampling import filter_logits, sample
from torch_normops.functional._softmax import log_softmax, softmax
from torch_normops.functional._topk import topk
from torch_normops.functional._variance import std, var, var_mean

__all__ = [
    "LogProbs",
    "MinMax",
    "add_layer_norm",
    "add_rms_norm",
    "amax",
    "amin",
    "aminmax",
    "argmax",
    "argmin",
    "cross_entropy",
    "filter_logits",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "logsumexp",
    "max",
    "min",
    "minmax",
    "normalize",
    "rms_norm",
    "sample",
    "softmax",
    "std",
    "topk",
    "var",
    "var_mean",
]
