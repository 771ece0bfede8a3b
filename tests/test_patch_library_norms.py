"""Every norm class of the installed transformers and diffusers that takes one tensor."""

import copy
import importlib
import inspect
import re
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import wave
from switching import calls, ours
from torch import nn

from torch_normops import patch

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]

WIDTH = 12
CONFIG = SimpleNamespace(hidden_size=WIDTH, rms_norm_eps=1e-6, eps=1e-6, layer_norm_eps=1e-6)
ARGUMENTS = {"config": CONFIG, "eps": 1e-6, "num_groups": 2}
# Settings that change the formula, for the classes that have them.
VARIANTS = {
    "data_format": "channels_first",
    "channel_first": False,
    "images": False,
    "bias": True,
    "elementwise_affine": False,
    "with_scale": False,
    "hidden_size": (3, WIDTH),
    "group_size": 4,
}
SHAPES = [(5, 3, WIDTH), (2, WIDTH, 5), (2, WIDTH, 3, 5), (2, WIDTH, 4, 3, 5)]


def norm_classes():
    for library in map(importlib.import_module, ("transformers", "diffusers")):
        root = Path(library.__file__).parent
        for path in sorted(root.rglob("*.py")):
            names = re.findall(r"^class (\w*[Nn]orm\w*)\(.*(?:nn\.|Norm)", path.read_text(), re.M)
            if names and not path.name.startswith("modular_"):
                with suppress(ImportError):  # it needs a library that is not installed
                    parts = path.relative_to(root.parent).with_suffix("").parts
                    module = importlib.import_module(".".join(parts))
                    yield from (getattr(module, name) for name in names)


def instances(cls):
    """The plain one first. A class that cannot be built from a width is a larger block."""
    parameters = inspect.signature(cls).parameters
    required = {
        name: ARGUMENTS.get(name, WIDTH)
        for name, p in parameters.items()
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    }
    positional = [WIDTH] if not required and "args" in parameters else []
    for variant in [{}, *({name: VARIANTS[name]} for name in VARIANTS if name in parameters)]:
        with suppress(Exception):
            yield cls(*positional, **required | variant)


def results(norm, x):
    """The output and the gradients, or None if the class refuses the input."""
    x = x.detach().requires_grad_()
    try:
        y = norm(x)
    except (RuntimeError, ValueError, AssertionError, IndexError, TypeError):
        return None
    loss = (y * wave(*y.shape)).sum()
    return y, *torch.autograd.grad(loss, [x, *norm.parameters()], allow_unused=True)


def assert_as_stock(norm, stock, x, tolerance):
    """Returns whether the class takes the input."""
    expected = results(stock, x)
    if expected is None:
        return False
    actual = results(norm, x)
    assert actual[0].stride() == expected[0].stride()
    for tensor, oracle in zip(actual, expected, strict=True):
        scale = 0 if oracle is None else oracle.abs().max().item()
        torch.testing.assert_close(tensor, oracle, rtol=0, atol=tolerance * scale)
    return True


def is_switched_and_right(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    stock = copy.deepcopy(norm)
    inputs = [x for shape in SHAPES if results(stock, x := torch.randn(shape) + 0.5) is not None]
    if not (patch(norm).switched and inputs):
        return False
    with calls() as counts:
        for x in inputs:
            norm(x)
    assert ours(counts)
    for x in inputs:
        for scale in (1, 2e-4, 3e-13, 1e6):
            assert assert_as_stock(norm, stock, scale * x, 2e-5)
        assert_as_stock(norm, stock, x.mT.contiguous().mT, 2e-5)
    for held in (torch.float32, torch.bfloat16):
        for given in (torch.float32, torch.bfloat16):
            assert_as_stock(norm.to(held), stock.to(held), inputs[0].to(given), 0.05)
    return True


@pytest.mark.fallback  # a rank at which a class only broadcasts by chance is left to it
@pytest.mark.started_first
def test_nine_in_ten_are_switched_and_none_changes_its_results():
    switched, left = [], []
    for cls in norm_classes():
        if len(inspect.signature(cls.forward).parameters) != 2:
            continue
        norms = [norm for norm in instances(cls) if not list(norm.children())]
        try:
            outcomes = list(map(is_switched_and_right, norms))
        except AssertionError as error:
            raise AssertionError(cls.__name__) from error
        if outcomes:
            (switched if outcomes[0] else left).append(cls.__name__)
    print(f"{len(switched)} switched, {len(left)} left: {left}")
    assert len(switched) >= max(250, 9 * len(left)), left
