"""TorchScript's entry points. Torch 2.16 has them only under these private names."""

from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "save", "script", "trace"]
