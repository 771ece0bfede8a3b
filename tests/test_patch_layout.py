"""Where PyTorch's norm gives a contiguous result, a model may go on to view it.

That is InstanceNorm, and before torch 2.15 GroupNorm on CUDA.
"""

import copy
from contextlib import contextmanager

import pytest
import torch
from support import HAS_GPU, channels_last, ops
from switching import randomized
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch_normops import _fallback, patch
from torch_normops._patch.layers import CUDA_KEEPS_CHANNELS_LAST

CHANNELS_LAST = torch.channels_last


def convolution(memory_format):
    return nn.Conv2d(4, 4, 3, bias=False).to(memory_format=memory_format)


def hooked(module):
    module.register_forward_pre_hook(lambda *_: None)
    return module


# What follows the norm, and whether our kernel can stay in channels-last with nobody the wiser.
TAILS = {
    "nothing": (list, False),
    "activation": (lambda: [nn.SiLU()], False),
    "convolution": (lambda: [nn.SiLU(), convolution(torch.contiguous_format)], False),
    "channels-last convolution": (lambda: [nn.SiLU(), convolution(CHANNELS_LAST)], True),
    "hooked convolution": (lambda: [nn.SiLU(), hooked(convolution(CHANNELS_LAST))], False),
    "idle dropout": (lambda: [nn.SiLU(), nn.Dropout(0.0), convolution(CHANNELS_LAST)], True),
    "dropout": (lambda: [nn.SiLU(), nn.Dropout(0.5), convolution(CHANNELS_LAST)], False),
}


class KernelInputs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.are_contiguous = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (ops.group_norm.default, ops.instance_norm.default):
            self.are_contiguous.append(args[0].is_contiguous())
        return op(*args, **(kwargs or {}))


def assert_stocks_layout(model, stock, x, stays_channels_last):
    """Returns both results."""
    patch(model)
    torch.manual_seed(1)
    with KernelInputs() as inputs:
        y = model(x)
    torch.manual_seed(1)
    expected = stock(x)
    assert inputs.are_contiguous == [not stays_channels_last]
    assert y.stride() == expected.stride()
    if len(model) <= 2 and not stays_channels_last:
        assert y.view(2, -1).shape == (2, 4 * 5 * 6)
    return y, expected


@contextmanager
def fake_cuda(monkeypatch):
    monkeypatch.setattr(_fallback, "KERNEL_DEVICES", ("cpu", "cuda"))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield


def on_cuda(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


@pytest.mark.parametrize("tail", TAILS)
def test_with_fake_tensors(tail, monkeypatch):
    make_tail, stays_channels_last = TAILS[tail]
    model, stock = (nn.Sequential(nn.GroupNorm(2, 4), *make_tail()) for _ in range(2))
    x = channels_last(torch.empty(2, 4, 5, 6))
    with fake_cuda(monkeypatch):
        for module in (*model, *stock):
            for name, parameter in module._parameters.items():
                module._parameters[name] = None if parameter is None else on_cuda(parameter)
        assert_stocks_layout(
            model, stock, on_cuda(x), stays_channels_last or CUDA_KEEPS_CHANNELS_LAST
        )


@pytest.mark.on_cuda
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("tail", TAILS)
def test_on_a_gpu(tail):
    make_tail, stays_channels_last = TAILS[tail]
    stock = randomized(nn.Sequential(nn.GroupNorm(2, 4), *make_tail())).cuda()
    x = channels_last(torch.randn(2, 4, 5, 6, device="cuda"))
    stays_channels_last |= CUDA_KEEPS_CHANNELS_LAST
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(*assert_stocks_layout(copy.deepcopy(stock), stock, x, stays_channels_last))


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_other_devices(where):
    stock = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()).to(where)
    model, x = copy.deepcopy(stock), channels_last(torch.randn(2, 4, 5, 6, device=where))
    patch(model)
    assert model(x).stride() == stock(x).stride()


@pytest.mark.parametrize("tail", TAILS)
def test_instance_norm_is_contiguous_on_the_cpu_too(tail):
    make_tail, stays_channels_last = TAILS[tail]
    stock, x = nn.Sequential(nn.InstanceNorm2d(4), *make_tail()), torch.randn(2, 4, 5, 6)
    model = copy.deepcopy(stock)
    assert_close(*assert_stocks_layout(model, stock, channels_last(x), stays_channels_last))
