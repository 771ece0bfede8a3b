"""Log-probabilities, with the logsumexp and the entropy, of logits or of a linear layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normops import _pytorch
from torch_normops._check import accuracy
from torch_normops._check.contest import Contest, public_call
from torch_normops._linear import autograd  # noqa: F401 (registers the operators)
from torch_normops._logits import linear_log_probs_formula, log_probs_formula
from torch_normops._ops._description import Family, Lines, Operator, Role, leaf


def _targets_for(x: Tensor, dim: int) -> Tensor:
    shape = x.shape[:dim] + x.shape[dim + 1 :]
    generator = torch.Generator(x.device).manual_seed(1)
    return torch.randint(x.size(dim), shape, generator=generator, device=x.device)


def _contest(x: Tensor, ours: Any, stock: Any, formula: Any, reach: float) -> Contest:
    """No term of the gradient is more than ``reach`` times the one that came in."""
    dtypes = [result.dtype for result in torch.utils._pytree.tree_leaves(ours())]
    return Contest(
        ours,
        stock,
        (x,),
        formula,
        lambda *exact: list(map(accuracy.log_softmax_bound, exact, dtypes)),
        lambda grad, _: [accuracy.gradient_bound(grad.abs().max().double() * reach, x.dtype)],
    )


def _cross_entropy(x: Tensor, dims: Sequence[int]) -> Contest:
    dim, target = min(1, x.dim() - 1), _targets_for(x, dims[0])
    logits = x if dims[0] == dim else x.movedim(dims[0], dim)
    return _contest(
        x,
        public_call("functional.cross_entropy", logits, target),
        lambda: _pytorch.cross_entropy(logits, target),
        lambda x: -log_probs_formula(x, target, dims)[0].mean(),
        1 / target.numel(),
    )


def _policy(x: Tensor, dims: Sequence[int]) -> Contest:
    dim, target = dims[0], _targets_for(x, dims[0])
    ours = public_call("functional.log_probs", x, target, dim=dim, entropy=True)

    def stock() -> tuple[Tensor, Tensor]:
        log_p = _pytorch.log_softmax(x, dim, dtype=torch.promote_types(x.dtype, torch.float32))
        return log_p.gather(dim, target.unsqueeze(dim)).squeeze(dim), -(log_p.exp() * log_p).sum(
            dim
        )

    def formula(x: Tensor) -> tuple[Tensor, ...]:
        return log_probs_formula(x, target, dims, entropy=True)[0:3:2]

    return _contest(x, lambda: ours()[::2], stock, formula, 1)


def _logsumexp(x: Tensor, arg: Sequence[int]) -> Contest:
    dims = tuple(arg)
    ours = public_call("functional.logsumexp", x, dims)
    return _contest(x, ours, lambda: _pytorch.logsumexp(x, dims), lambda x: x.logsumexp(dims), 1)


def _classes(*shape: int) -> Tensor:
    """Low enough to stay in range when a test adds to them."""
    return torch.randint(3, shape)


def _weights(classes: int) -> Tensor:
    return torch.rand(classes, dtype=torch.float64)


def _backward_sample() -> tuple[Any, ...]:
    logits, target, options = leaf(2, 5, 3), _classes(2, 3), ([1], 0.7, 3.0, 1)
    *_, entropy, _, maximum, log_sum = log_probs_formula(logits.detach(), target, *options, True)
    grads = (leaf(2, 3) for _ in range(4))
    return *grads, logits, target, *options, _weights(5), entropy, maximum, log_sum


def _linear_sample(dtype: torch.dtype = torch.float64) -> tuple[Any, ...]:
    factors = (leaf(*shape, dtype=dtype) for shape in ((4, 3), (5, 3), (5,)))
    return *factors, _classes(4), 0.7, 3.0, 1, True, True, _weights(5)


def _linear_backward_sample() -> tuple[Any, ...]:
    arguments = (a.detach() if isinstance(a, Tensor) else a for a in _linear_sample(torch.bfloat16))
    return torch.randn(4), None, torch.randn(4), None, [True] * 3, *arguments


def _accumulate_sample() -> tuple[Any, ...]:
    return torch.zeros(2, 3).short(), torch.zeros(2, 3).byte(), torch.randn(2, 3)


_GRADS = dict.fromkeys(
    (f"grad_{name}" for name in ("log_prob", "logsumexp", "entropy", "total")), Role.PER_LINE
)
_LOGITS = {"logits": Role.FULL, "target": Role.PER_LINE, "weight": Role.PER_CLASS}
_HEAD = {
    "input": Role.FULL,
    "target": Role.PER_LINE,
    **dict.fromkeys(("linear_weight", "linear_bias", "weight"), Role.PER_CLASS),
}

FAMILY = Family(
    [
        Operator(
            "log_probs",
            _LOGITS,
            [Role.PER_LINE] * 6,
            formula=log_probs_formula,
            onnx=log_probs_formula,
            differentiable_samples=[
                lambda: (leaf(2, 5, 3), _classes(2, 3), [1], 0.7, 3.0, 1, True, True, _weights(5)),
                lambda: (leaf(5, 3).t(), _classes(3), [-1], 2.0, None, -100, True),
                lambda: (leaf(2, 3, 4), None, [2, 0]),
            ],
            samples=[lambda: (leaf(), None, [0])],
        ),
        Operator(
            "_log_probs_backward",
            _LOGITS | _GRADS | dict.fromkeys(("entropy", "maximum", "log_sum"), Role.PER_LINE),
            [Role.FULL],
            samples=[_backward_sample],
        ),
        Operator(
            "linear_log_probs",
            _HEAD,
            [Role.PER_LINE] * 4,
            Lines.WHOLE,
            formula=linear_log_probs_formula,
            onnx=linear_log_probs_formula,
            samples=[_linear_sample],
        ),
        Operator(
            "_linear_log_probs_backward",
            _HEAD | _GRADS,
            [*[Role.PER_LINE] * 4, Role.FULL, Role.FULL, *[Role.PER_CLASS] * 4],
            Lines.WHOLE,
            samples=[_linear_backward_sample],
        ),
        Operator(
            "_accumulate_",
            dict.fromkeys(("high", "low", "addend"), Role.FULL),
            [],
            Lines.WHOLE,
            samples=[_accumulate_sample],
        ),
    ],
    contests={
        "cross_entropy": _cross_entropy,
        "log_probs_entropy": _policy,
        "logsumexp": _logsumexp,
    },
    self_check=[("cross_entropy", "cross_entropy", (32, 50257), (1,))],
)
