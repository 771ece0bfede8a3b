"""Logits that have not been built, so that a loss can do without them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_normops._fallback import note_fallback


class Step(NamedTuple):
    name: str  # of a method of Tensor
    arguments: tuple[Any, ...] = ()


class DeferredLogits:
    """Stands for ``head(hidden)`` in a model's ``forward``, and notes how that scales and caps it.

    Any other use builds the logits, by the very steps that the model asked for.
    """

    def __init__(self, head: Any, hidden: Tensor, steps: tuple[Step, ...] = ()) -> None:
        self.head, self.hidden, self.steps = head, hidden, steps
        self.built: Tensor | None = None

    def build(self) -> Tensor:
        if self.built is None:
            note_fallback("loss=True", "a forward that uses its logits")
            logits = self.head(self.hidden)
            for name, arguments in self.steps:
                logits = getattr(logits, name)(*arguments)
            self.built = logits
        return self.built

    def scaling(self) -> tuple[float, float | None]:
        """The temperature and the soft cap that come to the same as the steps."""
        factor, softcap = 1.0, None
        for name, arguments in self.steps:
            if name == "mul":
                factor *= arguments[0]
            elif name == "div":
                factor /= arguments[0]
            elif name == "tanh":
                softcap = 1 / factor  # tanh(factor * z) is factor * softcap * tanh(z / softcap)
        return 1 / factor, softcap

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.head.out_features))

    def float(self) -> Any:
        return self._then(Step("float"))

    def contiguous(self) -> Any:
        return self._then(Step("contiguous"))

    def tanh(self) -> Any:
        is_capped = any(step.name == "tanh" for step in self.steps)
        return self.build().tanh() if is_capped else self._then(Step("tanh"))

    def __mul__(self, other: Any) -> Any:
        return self._then(Step("mul", (other,))) if _is_scale(other) else self.build() * other

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._then(Step("div", (other,))) if _is_scale(other) else self.build() / other

    def _then(self, step: Step) -> Any:
        if self.built is not None:  # and perhaps changed in place
            return getattr(self.built, step.name)(*step.arguments)
        return DeferredLogits(self.head, self.hidden, (*self.steps, step))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.build(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs or {}))
        return function(*args, **kwargs)


def _is_scale(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _building(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.build(), name)(*others)


# Python looks these up on the class, past __getattr__.
for _name in "add radd sub rsub rtruediv pow neg matmul lt le gt ge getitem setitem len".split():  # noqa: SIM905
    setattr(DeferredLogits, f"__{_name}__", _building(f"__{_name}__"))
