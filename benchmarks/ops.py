"""What the benchmark has to be told about an op. The rest comes from the op's contest."""

from dataclasses import dataclass
from typing import Literal

Arg = Literal["adjacent dims", "dims", "dim", "groups", "channels", "k", "filters", "nothing"]


@dataclass(frozen=True)
class Op:
    family: str  # its line in the summary
    arg: Arg = "adjacent dims"
    reads_input: bool = True
    has_backward: bool = True


_NORMS = "LayerNorm, RMSNorm, InstanceNorm"
_LOSSES = "Cross-entropy, log-probabilities"
_OPS = {
    "group_norm": Op("GroupNorm", "groups"),
    "group_norm_silu": Op("GroupNorm with SiLU", "groups"),
    "group_norm_gelu": Op("GroupNorm with GELU", "groups"),
    **dict.fromkeys(("layer_norm", "add_layer_norm", "ada_layer_norm"), Op(_NORMS)),
    **dict.fromkeys(("rms_norm", "add_rms_norm", "rms_norm_silu"), Op(_NORMS)),
    **dict.fromkeys(("instance_norm", "instance_norm_leaky_relu"), Op(_NORMS, "channels")),
    **dict.fromkeys(("softmax", "log_softmax"), Op("Softmax, log-softmax")),
    "l2_normalize": Op("L2 normalize", "dims"),
    **dict.fromkeys(("max", "min", "minmax"), Op("Max, min with index")),
    **dict.fromkeys(("cross_entropy", "log_probs_entropy"), Op(_LOSSES, "dim")),
    "logsumexp": Op(_LOSSES, "dims"),
    "topk": Op("Top-k", "k"),
    "sample": Op("Sampling", "filters", has_backward=False),
    "truncated_normal": Op("Truncated normal", "nothing", reads_input=False, has_backward=False),
}


def describe(op: str) -> Op:
    """One that is not listed takes the defaults, and is a family of its own."""
    return _OPS.get(op, Op(op))
