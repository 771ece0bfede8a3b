"""InstanceNorm, which is GroupNorm with a group for each channel."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_normops import _pytorch
from torch_normops._checkpoints import has_saved_tensor_hooks
from torch_normops._layout import in_nearest_format, surely
from torch_normops._library import direct
from torch_normops._norm_steps import Options, PlainNorm, over_channels
from torch_normops._onnx import is_exporting_to_onnx
from torch_normops.functional._norms import alike, any_falls_back, goes_in_steps, has_subclass
from torch_normops.functional._subclasses import beneath_subclass
from torch_normops.functional._tracing import as_leaf, call_operator, has_proxy


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str = "none",
    negative_slope: float = 0.01,
) -> Tensor:
    """``F.instance_norm``, and an activation in the same pass. Channels-last input stays so.

    >>> instance_norm(torch.tensor([[[1.0, 3.0]]]), activation="leaky_relu")
    tensor([[[-0.0100,  1.0000]]])
    """
    is_bare = running_mean is None and running_var is None and use_input_stats is True
    if (
        is_bare
        and type(momentum) is float
        and not (is_dynamo_compiling() or has_saved_tensor_hooks())
    ):
        output = direct.instance_norm(input, weight, bias, eps, activation, negative_slope)
        if output is not None:
            return output

    running, settings = (running_mean, running_var), (use_input_stats, momentum, eps)
    if has_proxy(input, *running, weight, bias):
        keywords = {"activation": activation, "negative_slope": negative_slope}
        return as_leaf(instance_norm, input, *running, weight, bias, *settings, **keywords)

    def plain(norm: Any) -> PlainNorm:
        return lambda x, weight, bias: norm(x, *running, weight, bias, *settings)

    options, stock = (
        Options(weight, bias, eps, activation, 0.0, negative_slope),
        _pytorch.instance_norm,
    )
    tensors = input, *running, weight, bias
    if not (activation == "none" and options.has_plain_parameters(1)) and goes_in_steps(*tensors):
        return over_channels(plain(instance_norm), input, options)
    if has_subclass(*tensors):
        return beneath_subclass("instance_norm", {stock: instance_norm}, stock, *tensors, *settings)
    if any_falls_back("instance_norm", eps, *tensors) or is_exporting_to_onnx():
        return over_channels(plain(stock), input, options)
    if not isinstance(momentum, (float, int, Real, Tensor)):
        raise TypeError(f"instance_norm: momentum must be a number, but got {momentum!r}")
    if not isinstance(use_input_stats, bool):
        raise TypeError(
            f"instance_norm: use_input_stats must be a bool, but got {use_input_stats!r}"
        )
    _check_like_pytorch(input, running_mean, running_var, use_input_stats)
    return _run(
        in_nearest_format(input),
        running_mean,
        running_var,
        use_input_stats,
        float(momentum),
        options,
    )


def _run(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    options: Options,
) -> Tensor:
    options = alike(options, input.shape[1:2], input.shape[:2])
    if running_mean is None or running_var is None or surely(input.size(1) == 0):
        return call_operator("instance_norm", input, *options)[0]
    dtype = torch.promote_types(input.dtype, torch.float32)
    if not use_input_stats:
        # Copies, since the running statistics may move on before the backward pass.
        given = (
            r.to(dtype, copy=True).expand(input.size(0), -1) for r in (running_mean, running_var)
        )
        return call_operator("apply_instance_norm", input, *given, *options)
    output, mean, variance = call_operator("instance_norm", input, *options)
    if not surely(input.numel() == 0):  # which says nothing of the statistics
        count = math.prod(input.shape[2:])
        for running, own in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            running.copy_(running.to(dtype) * (1 - momentum) + own.detach().mean(0) * momentum)
    return output


def _check_like_pytorch(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, use_input_stats: bool
) -> None:
    if use_input_stats and surely(math.prod(input.shape[2:]) == 1):
        raise ValueError(
            "instance_norm: Expected more than 1 spatial element when training, "
            f"but got shape {list(input.shape)}"
        )
    if not use_input_stats and (running_mean is None or running_var is None):
        raise RuntimeError(
            "instance_norm: running_mean and running_var must be given if use_input_stats is False"
        )
    if (running_mean is None) != (running_var is None):
        raise ValueError(
            "instance_norm: running_mean and running_var must be given both or neither"
        )
    for name, running in (("running_mean", running_mean), ("running_var", running_var)):
        if running is None:
            continue
        if running.dim() != 1 or surely(running.size(0) != input.size(1)):
            problem = f"have shape [{input.size(1)}], but got {list(running.shape)}"
        elif running.device != input.device:
            problem = f"be on the same device as input ({input.device}), but is on {running.device}"
        elif running.requires_grad:
            problem = "not require grad"
        else:
            continue
        raise RuntimeError(f"instance_norm: {name} must {problem}")
