"""Probes for the tests that switch a model over."""

from collections import Counter
from contextlib import contextmanager

import torch


@contextmanager
def calls():
    """Counts the operators that the profiler sees, by names such as "normops::softmax"."""
    counts = Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    counts.update(event.name() for event in profile.kineto_results.events())


def ours(counts):
    prefix = "normops::"
    return {name.removeprefix(prefix): n for name, n in counts.items() if name.startswith(prefix)}


def is_overridden():
    """PyTorch's squares overflow here, and it returns 0."""
    return torch.nn.functional.normalize(torch.tensor([[3e30, 4e30]])).all().item()


def randomized(model):
    """A norm starts with weight 1 and bias 0, which would hide a mistake in either."""
    for module in model.modules():
        if "norm" in type(module).__name__.lower() or isinstance(module, torch.nn.GroupNorm):
            for name, parameter in module.named_parameters(recurse=False):
                torch.nn.init.normal_(parameter, 0.0 if name == "bias" else 1.0, 0.3)
    return model


def small_network():
    nn = torch.nn
    return randomized(
        nn.Sequential(
            nn.Conv2d(3, 8, 1),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
            nn.Sequential(nn.Conv2d(8, 6, 1), nn.GroupNorm(3, 6), nn.GELU()),
            nn.GroupNorm(1, 6),
            nn.LogSoftmax(1),
        )
    )


def is_patched(model):
    return any("forward" in vars(module) for module in model.modules())
