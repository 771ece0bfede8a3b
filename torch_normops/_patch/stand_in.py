"""Runs a foreign class's ``forward`` where it can do arithmetic, and nothing else."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torch_normops._patch import traits
from torch_normops._patch.traits import ABSENT, Member, Settings, Shapes, Traits

# None of these has a threshold, so a formula of them that is right on random input is right on all.
# The exception is the clamp of F.normalize, which the probe looks out for.
_ARITHMETIC = {
    *("add", "sub", "rsub", "neg", "mul", "div", "reciprocal", "addcmul", "pow", "sqrt", "rsqrt"),
    *("sum", "mean", "var", "std", "var_mean", "linalg_vector_norm", "clamp_min"),
    *("native_layer_norm", "_fused_rms_norm", "_to_copy", "clone", "alias", "expand"),
    *("view", "_unsafe_view", "permute", "transpose", "t", "squeeze", "unsqueeze"),
}


class Unsuitable(BaseException):
    """Says why a module is left as it is. No ``except Exception`` in a ``forward`` can stop it."""


class StandIn:
    """Plays a module with the same settings and random tensors, and notes which it reads."""

    def __init__(self, cls: type[nn.Module], settings: Settings, shapes: Shapes) -> None:
        self.cls, self.settings, self.shapes = cls, settings, shapes
        self.generator = torch.Generator().manual_seed(0)
        self._tensors = {name: self.random(shape) for name, shape in shapes.items()}
        # Python finds an attribute of the class first, so one that hides it must be in place.
        self._hiding = {name for name in (*settings, *shapes) if hasattr(cls, name)}
        self._hiding -= set(dir(nn.Module))
        self.names_read = set(traits.members(cls))

    def random(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def module(self, dtype: torch.dtype, training: bool = False) -> nn.Module:
        """``Module.__getattr__`` looks in ``_parameters`` first, so that gets to see every read."""
        module = object.__new__(self.cls)
        attributes = _Attributes(self, dtype)
        vars(module).update(training=training, _parameters=attributes, _buffers={}, _modules={})
        vars(module).update({name: attributes[name] for name in self._hiding})
        return module

    def read(self, name: str, dtype: torch.dtype) -> Any:
        self.names_read.add(name)
        if name in self._tensors:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                return self._tensors[name].to(dtype)
        value = self.settings.get(name, ABSENT)
        if value is not ABSENT and not traits.is_plain(value):
            raise Unsuitable(f"it depends on its attribute {name}")
        return copy.copy(value)

    def call(self, module: nn.Module, input: Tensor) -> tuple[Any, "Arithmetic"]:
        with Arithmetic() as record:
            return self.cls.forward(module, input), record

    def traits(self, members: Sequence[Member]) -> Traits:
        """Raises ``Unsuitable`` if it has read an object, for which nothing can stand in."""
        names = sorted(self.names_read)
        settings = {n: self.read(n, torch.float32) for n in names if n not in self.shapes}
        shapes = {name: self.shapes[name] for name in names if name in self.shapes}
        return Traits(settings, shapes, traits.members(self.cls), tuple(members))


class _Attributes:
    def __init__(self, stand_in: StandIn, dtype: torch.dtype) -> None:
        self._stand_in, self._dtype = stand_in, dtype

    def __contains__(self, name: str) -> bool:
        return self[name] is not ABSENT

    def __getitem__(self, name: str) -> Any:
        return self._stand_in.read(name, self._dtype)


class Arithmetic(TorchDispatchMode):
    """Stops any other operator before it runs: a random draw, say, or a collective."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: list[str] = []
        self.constants: set[float] = set()
        self._results: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares the import of Dynamo

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace != "aten" or name.removesuffix("_") not in _ARITHMETIC:
            raise Unsuitable(f"it calls {op.overloadpacket}")
        if op._schema.is_mutable and not any(args[0] is own for own in self._results):
            raise Unsuitable("it writes into a tensor")
        if not torch.is_grad_enabled():
            raise Unsuitable("it has a gradient of its own")
        self.operators.append(name)
        self.constants.update(_numbers(args))
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self._results.append(result)
        return result


def _numbers(arguments: Sequence[Any]) -> Iterator[float]:
    return (float(item) for item in arguments if type(item) in (int, float))
