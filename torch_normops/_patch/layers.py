"""How a switched norm runs, and that for each of PyTorch's own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm

from torch_normops import functional
from torch_normops._activations import activate
from torch_normops._fallback import note_fallback
from torch_normops._journal import Journal
from torch_normops._layout import is_channels_last, surely
from torch_normops._patch import observers
from torch_normops._patch.traits import Traits
from torch_normops._torch_build import RELEASE
from torch_normops._wrappers import is_wrapped


class Activation(NamedTuple):
    name: str
    negative_slope: float = 0.01


NO_ACTIVATION = Activation("none")
# Whether PyTorch's GroupNorm does so, as it always has on the CPU.
CUDA_KEEPS_CHANNELS_LAST = RELEASE >= (2, 15)


@dataclass(frozen=True)
class Norm:
    """The replacement for a norm's ``forward``. A parent that fuses calls ``run`` itself."""

    # Takes the module, the input, the activation, and the modules that the result goes through.
    run: Callable[[Any, Tensor, Activation, Sequence[Any]], Tensor]
    functions: tuple[str, ...]  # in torch.nn.functional, which the class's forward calls
    argument: str = "input"
    traits: Traits | None = None  # for a norm that was probed

    def __call__(self, module: nn.Module, _: Journal, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return self.run(module, args[0], NO_ACTIVATION, ())
        if not args and list(kwargs) == [self.argument]:
            return self.run(module, kwargs[self.argument], NO_ACTIVATION, ())
        return type(module).forward(module, *args, **kwargs)  # which raises the TypeError

    def why_outdated(self, module: nn.Module) -> str | None:
        """What has come about since ``patch``, so that ``run`` would not do as the class does."""
        for function in self.functions:
            if is_wrapped(function):
                return f"a wrapped F.{function}"
        if self.traits is not None and not self.traits.hold_for(module):
            return "attributes that have changed since patch"
        return None


def why_wrapped(functions: Iterable[str | None]) -> str | None:
    wrapped = next((name for name in functions if name and is_wrapped(name)), None)
    return wrapped and f"F.{wrapped} has been wrapped"


def _group_norm(
    norm: nn.GroupNorm, input: Tensor, activation: Activation, followers: Sequence[Any]
) -> Tensor:
    if (
        not CUDA_KEEPS_CHANNELS_LAST
        and isinstance(input, Tensor)
        and (input.is_cuda or input.is_meta)
    ):
        input = _contiguous_if_seen(input, followers)
    return functional.group_norm(
        input,
        norm.num_groups,
        norm.weight,
        norm.bias,
        norm.eps,
        activation=activation.name,
        negative_slope=activation.negative_slope,
    )


def _layer_norm(norm: nn.LayerNorm, input: Tensor, activation: Activation, _: Any) -> Tensor:
    return functional.layer_norm(
        input,
        norm.normalized_shape,
        norm.weight,
        norm.bias,
        norm.eps,
        activation=activation.name,
        negative_slope=activation.negative_slope,
    )


def _rms_norm(norm: nn.RMSNorm, input: Tensor, activation: Activation, _: Any) -> Tensor:
    return functional.rms_norm(
        input,
        norm.normalized_shape,
        norm.weight,
        norm.eps,
        activation=activation.name,
        negative_slope=activation.negative_slope,
    )


def _instance_norm(
    norm: Any, input: Tensor, activation: Activation, followers: Sequence[Any]
) -> Tensor:
    norm._check_input_dim(input)
    batch_dims = input.dim() - norm._get_no_batch_dim()
    reason = None
    if surely(input.size(batch_dims) != norm.num_features):  # an error or a warning
        reason = "an input whose channels are not num_features"
    elif norm.eps == 0:  # PyTorch then gives zeros for a constant channel, and the formula NaN
        reason = "an eps of 0"
    if reason is not None:
        note_fallback(type(norm).__name__, reason)
        return activate(type(norm).forward(norm, input), *activation)
    weight = norm.weight
    if weight is not None and weight.requires_grad:
        weight = weight.clone()  # as in PyTorch, it may then change before the backward pass
    output = functional.instance_norm(
        _contiguous_if_seen(input, followers) if batch_dims else input[None].contiguous(),
        norm.running_mean,
        norm.running_var,
        weight,
        norm.bias,
        norm.training or not norm.track_running_stats,
        norm.momentum or 0.0,
        norm.eps,
        activation=activation.name,
        negative_slope=activation.negative_slope,
    )
    return output if batch_dims else output.squeeze(0)


NORMS: dict[type[nn.Module], Norm] = {
    nn.GroupNorm: Norm(_group_norm, ("group_norm",)),
    nn.LayerNorm: Norm(_layer_norm, ("layer_norm",)),
    nn.RMSNorm: Norm(_rms_norm, ("rms_norm",), "x"),
    _InstanceNorm: Norm(_instance_norm, ("instance_norm",)),
}


def _contiguous_if_seen(input: Tensor, followers: Sequence[Any]) -> Tensor:
    """Where PyTorch's result is always contiguous, the model may count on that to view it."""
    if _ends_in_channels_last(followers):
        return input
    if input.is_cpu:
        return input.contiguous()
    return torch.ops.aten.contiguous.default(input)  # the method needs CUDA, even for a fake


def _ends_in_channels_last(modules: Sequence[Any]) -> bool:
    """Whether a tensor goes unseen to a convolution that would make it channels-last anyway."""
    for module in modules:
        if not isinstance(module, nn.Module) or observers.is_watched(module):
            return False
        if type(module).forward is nn.Sequential.forward:
            return _ends_in_channels_last(list(module.children()))
        if type(module) in (nn.Conv2d, nn.Conv3d):
            return is_channels_last(module.weight)  # type: ignore[arg-type]
        # Which elements a dropout drops depends on the layout.
        if type(module) is not nn.Dropout or (module.training and module.p > 0):
            return False
    return False
