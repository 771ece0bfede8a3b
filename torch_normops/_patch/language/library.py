"""What is needed of transformers, which whoever holds one of its models has imported already."""

import inspect
import sys
from typing import Any

import torch.nn.functional as F
from torch.nn import Module

from torch_normops._patch.switch import is_ours
from torch_normops._wrappers import is_defined_in, is_pytorchs

KNOWN_VERSIONS = ("5.27",)
_GENERATION = "transformers.generation.utils"
_MODELS = "transformers.modeling_utils"
_LOSSES = "transformers.loss.loss_utils"


def can_generate(module: Module) -> bool:
    models, generation = sys.modules.get(_MODELS), sys.modules.get(_GENERATION)
    return (
        models is not None
        and generation is not None
        and isinstance(module, models.PreTrainedModel)
        and isinstance(module, generation.GenerationMixin)
    )


def why_unknown() -> str | None:
    version = sys.modules["transformers"].__version__
    if ".".join(version.split(".")[:2]) in KNOWN_VERSIONS:
        return None
    return f"transformers {version} is not a known version ({', '.join(KNOWN_VERSIONS)})"


def stock_loss(model: Module) -> Any:
    """What ``model.loss_function`` is, unless one has been set on the instance."""
    losses = sys.modules[_LOSSES].LOSS_MAPPING
    return losses.get(getattr(model, "loss_type", None), losses["ForCausalLM"])


def has_plain_causal_loss(model: Module) -> bool:
    """Other libraries replace any of the three functions that it goes through."""
    loss = stock_loss(model)
    return (
        is_defined_in(loss, _LOSSES)
        and loss.__name__ == "ForCausalLMLoss"
        and is_defined_in(sys.modules[_LOSSES].fixed_cross_entropy, _LOSSES)
        and is_pytorchs(F.cross_entropy, "cross_entropy")
    )


def is_own_forward(forward: Any) -> bool:
    """Beneath any decorators. Anyone else's may have side effects, or tell logits by their type."""
    namespace = getattr(inspect.unwrap(forward), "__globals__", {})
    return namespace.get("__name__", "").startswith("transformers.models.")


def is_overridden(model: Module, name: str) -> bool:
    """In the model's class, or by someone else on the instance."""
    mixin, base = sys.modules[_GENERATION].GenerationMixin, sys.modules[_MODELS].PreTrainedModel
    stock = getattr(mixin, name, None) or getattr(base, name, None)
    is_bound = name in vars(model) and not is_ours(vars(model)[name])
    return is_bound or getattr(type(model), name, None) is not stock


def is_warper(processor: Any, *kinds: str) -> bool:
    """Whether it is transformers' own class of such a kind, such as "TopK", and masks with -inf."""
    classes = vars(sys.modules["transformers.generation.logits_process"])
    return getattr(processor, "filter_value", -float("inf")) == -float("inf") and any(
        type(processor) is classes[f"{kind}LogitsWarper"] for kind in kinds
    )
