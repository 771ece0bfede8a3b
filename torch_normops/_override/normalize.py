"""The switch for ``F.normalize``, which is written in Python and so has no kernel to replace."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from torch_normops._checkpoints import has_saved_tensor_hooks
from torch_normops._dims import Dims, as_list
from torch_normops._fallback import allow_fallback, eps_falls_back, falls_back
from torch_normops._layout import in_own_order
from torch_normops._library import direct, ops
from torch_normops._override.bodies import PythonFunction

_function = PythonFunction("normalize")
_stock = _function.stock


def install_switch() -> None:
    _function.give_body(_body, _switch)


def _body(
    input: Tensor,
    p: float = 2.0,
    dim: Dims | None = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Tensor:
    return _switch(input, p, dim, eps, out)


def _switch(input: Tensor, p: float, dim: Dims | None, eps: float, out: Tensor | None) -> Tensor:
    if not (_is_overridden(input, out) and _has_kernel(input, p, eps, out)):
        return _stock(input, p, dim, eps, out)
    dims = as_list("normalize", dim)
    if torch.is_grad_enabled() and has_saved_tensor_hooks():
        if torch._C._are_functorch_transforms_active():  # _Quotient has no rules for them
            return _stock(input, p, dim, eps, out)
        if input.requires_grad:
            divisor = input.norm(p, dim, keepdim=True).clamp_min(eps).expand_as(input)
            return _Quotient.apply(input, divisor.detach(), dims, eps)  # type: ignore[no-untyped-call]
    return _normalize(input, dims, eps)


def _is_overridden(input: Tensor, out: Tensor | None) -> bool:
    """As with the kernels, tracers and wrappers such as DTensor get PyTorch's operators."""
    return (
        not torch.compiler.is_compiling()
        and direct.is_overridden()
        # A mode or a subclass sees the call first, and may come back with it.
        and not has_torch_function_variadic(input, out)
        and getattr(type(input), "__torch_dispatch__", None) is Tensor.__torch_dispatch__
        and not torch._C._is_tracing()
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None
    )


def _has_kernel(input: Tensor, p: float, eps: float, out: Tensor | None) -> bool:
    if p != 2 or out is not None:
        allow_fallback("normalize", "out=" if p == 2 else f"p={p}")
        return False
    return not (falls_back("normalize", input) or eps_falls_back("normalize", eps))


def _normalize(input: Tensor, dims: list[int] | None, eps: float) -> Tensor:
    output = direct.normalize(input, 2, dims, eps)
    return ops.l2_normalize.default(in_own_order(input), dims, eps) if output is None else output


class _Quotient(torch.autograd.Function):
    """Our result and derivatives, in the place of PyTorch's last step, ``input / divisor``.

    It saves what that would. Hooks may be a checkpoint's, which matches the tensors of its two
    passes by position alone, and must be right even if only one of them was overridden.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, divisor: Tensor, dims: list[int] | None, eps: float
    ) -> Tensor:
        ctx.save_for_backward(divisor, input)
        ctx.save_for_forward(input)
        output = _normalize(input, dims, eps)
        ctx.dims, ctx.eps, ctx.dtype = dims, eps, output.dtype  # autocast may have widened it
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _times_jacobian(ctx, grads[0]), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _times_jacobian(ctx, tangents[0])


def _times_jacobian(ctx: Any, vector: Tensor) -> Tensor:
    """From either side, since it is symmetric."""
    vector, input = vector.to(ctx.dtype), ctx.saved_tensors[-1].to(ctx.dtype)
    return ops._l2_normalize_backward.default(vector, input, ctx.dims, ctx.eps)
