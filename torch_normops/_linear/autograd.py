"""The first derivatives of the linear forms, in reverse mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from torch_normops._constants import never_compiled_alone
from torch_normops._fill import is_dtensor
from torch_normops._library import ops
from torch_normops._linear.head import Gradients
from torch_normops._linear.operators import gradients_in, library, with_defaults
from torch_normops._recording import is_recorded


class LinearLogProbs(torch.autograd.Function):
    """``normops::linear_log_probs``. Its backward pass builds the logits again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return ops.linear_log_probs.default(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:4], inputs[-1])
        ctx.options = inputs[4:-1]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        *tensors, weight = ctx.saved_tensors
        if all(grad is None for grad in grads):
            return (None,) * 10
        wanted = [*ctx.needs_input_grad[:3]]
        with torch.no_grad():
            results = ops._linear_log_probs_backward.default(
                *grads, wanted, *tensors, *ctx.options, weight
            )
            final = settled(gradients_in(results), 1, tensors[0].dtype, overwrites=True)
        return *only_once(final, *grads, *tensors[:3]), *[None] * 7


class LinearLoss(torch.autograd.Function):
    """Gives ``loss`` the gradients that were taken along with it. They only need scaling."""

    @staticmethod
    def forward(loss: Tensor, *inputs_and_gradients: Any) -> Tensor:
        return loss.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad():
            final = settled(gradients_in(saved), grads[0], saved[0].dtype, not _is_retained())
        return None, *only_once(final, *grads, *saved[:3]), *[None] * 6


def _is_retained() -> bool:
    return torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()


def settled(
    gradients: Gradients, grad: Tensor | int, dtype: torch.dtype, overwrites: bool
) -> list[Any]:
    """Those of the input, the weight and the bias, times ``grad``."""
    if is_dtensor(gradients.unit):
        return _settled_shards(gradients, grad, dtype, overwrites)
    # A sum over no targets may have been divided by their number.
    factor = (gradients.unit * grad).masked_fill(gradients.unit == 0, 0)
    return [
        *(None if s is None else s.times(factor, dtype, overwrites) for s in gradients[:2]),
        None if gradients.bias is None else (gradients.bias * factor).to(dtype),
    ]


def _settled_shards(gradients: Any, grad: Any, dtype: torch.dtype, overwrites: bool) -> list[Any]:
    """Each rank settles its own. It has its own unit, and halves of sums cannot be added up."""
    own = tree_map_only(Tensor, lambda tensor: tensor.to_local(), gradients)
    shards = settled(own, grad.full_tensor() if is_dtensor(grad) else grad, dtype, overwrites)
    wholes: list[Any] = [s if s is None else s.high for s in gradients[:2]] + [gradients.bias]
    return [
        shard
        if shard is None
        else type(whole).from_local(
            shard, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
        )
        for shard, whole in zip(shards, wholes, strict=True)
    ]


def only_once(gradients: Sequence[Any], *sources: Any) -> Sequence[Any]:
    """With ``create_graph``, they would otherwise pass for constants."""
    if not torch.is_grad_enabled():
        return gradients
    tensors = [source for source in sources if source is not None]
    return [g if g is None else _Final.apply(g, *tensors) for g in gradients]  # type: ignore[no-untyped-call]


class _Final(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(
            "torch_normops: linear_log_probs and linear_cross_entropy have first derivatives only. "
            "For more, pass the logits to log_probs or cross_entropy"
        )


def refuse_tangents(*factors: Tensor | None) -> None:
    if torch.compiler.is_dynamo_compiling() or forward_ad._current_level < 0:
        return
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in factors):
        raise NotImplementedError(
            "torch_normops: linear_log_probs and linear_cross_entropy have derivatives in reverse "
            "mode only. For forward mode, pass the logits to log_probs or cross_entropy"
        )


@never_compiled_alone
def _record(*arguments: Any) -> Any:
    """``register_autograd`` would drop tangents silently."""
    factors = arguments[:3]
    refuse_tangents(*factors)
    if is_recorded(*factors):
        return LinearLogProbs.apply(*with_defaults(arguments))  # type: ignore[no-untyped-call]
    with torch._C._AutoDispatchBelowAutograd():
        return ops.linear_log_probs.default(*arguments)


library.impl("linear_log_probs", _record, "Autograd")
