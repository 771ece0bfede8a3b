"""TorchScript's entry points. Torch 2.16 has them only under these private names."""

import torch
from torch.jit._script import interface, script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "save", "script", "trace"]


def restore_decorators():
    """MONAI and parts of transformers cannot be imported without them."""
    torch.jit.script, torch.jit.interface = script, interface
