"""Has PyTorch's own functions run our kernels. The switch is in csrc/python/override.cpp."""

import functools

import torch

from torch_normops._fallback import warn_of_missing_cuda
from torch_normops._library import direct
from torch_normops._override import cross_entropy, normalize, norms
from torch_normops._scope import End, Scope


def override() -> Scope:
    """Makes ``F.normalize(x)``, ``x.argmax(1)``, ``torch.softmax(x, -1)`` and so on run ours.

    It applies to the current thread, and to the backward pass of what ran there. It can be nested,
    and also serves as a decorator.

    >>> with torch_normops.override():
    ...     torch.nn.functional.normalize(torch.tensor([[3e19, 4e19]]))
    tensor([[0.6000, 0.8000]])
    """
    return Scope(_begin)


def _begin() -> End:
    if torch.compiler.is_dynamo_compiling():  # a graph holds PyTorch's operators either way
        return lambda: None
    if torch.cuda.is_initialized():
        warn_of_missing_cuda(stacklevel=5)
    _install_switches()
    return direct.begin_override()


@functools.cache
def _install_switches() -> None:
    cross_entropy.install_switch()
    normalize.install_switch()
    norms.install_switches()
