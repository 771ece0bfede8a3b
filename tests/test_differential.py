"""Small models through every pair of tools, switched over and stock. Both must give the same."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from foreign_norms import PlainRMSNorm
from support import wave
from switching import calls, ours, randomized
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_normops

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


class Convolutional(nn.Module):
    """Its bare norm saves tensors of the same shapes on every route, so a mix-up is silent."""

    def __init__(self):
        super().__init__()
        self.projection = nn.Conv2d(4, 4, 1)
        self.layers = nn.Sequential(nn.GroupNorm(2, 4, affine=False), nn.SiLU(), nn.Tanh())
        self.head = nn.Sequential(nn.GroupNorm(1, 4), nn.GELU(), nn.LogSoftmax(1))

    def forward(self, x):
        return self.head(self.layers(self.projection(x)))


class Residual(nn.Module):
    def __init__(self):
        from diffusers.models.resnet import ResnetBlock2D

        super().__init__()
        self.projection = nn.Linear(4, 6)
        self.block = ResnetBlock2D(in_channels=4, temb_channels=6, groups=2)

    def forward(self, x):
        return self.block(x, self.projection(x.mean((2, 3))))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(4, 4)
        self.softmax = nn.Softmax(-1)

    def forward(self, x):
        tokens = x.flatten(2).mT
        keys = F.normalize(self.projection(tokens), dim=-1)
        mixed = self.softmax(4 * keys @ tokens.mT) @ tokens
        return mixed.log_softmax(1) * tokens.amax(1, keepdim=True)


class Probed(nn.Module):
    """A norm of another library, and PyTorch's other norms, each fused by this very forward."""

    def __init__(self):
        super().__init__()
        self.projection = nn.Conv2d(4, 4, 1)
        self.norms = nn.Sequential(nn.InstanceNorm2d(4), nn.LeakyReLU(), nn.LayerNorm(5))
        self.norm = PlainRMSNorm(5)
        self.activation = nn.SiLU()

    def forward(self, x):
        return self.activation(self.norm(self.norms(self.projection(x))))


@dataclass
class Job:
    model: nn.Module
    x: torch.Tensor
    call: Callable
    around_forward: list[Callable[[], AbstractContextManager]] = field(default_factory=list)


def lora(job):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["projection"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, job.model)


def offloading(job):
    import accelerate

    # An exported graph reads its children's weights without calling them.
    whole = [type(job.model).__name__] if isinstance(job.model, torch.fx.GraphModule) else None
    accelerate.cpu_offload(job.model, torch.device("cpu"), preload_module_classes=whole)


def hooks(job):
    """They are gone by the backward pass. Scaling by one changes nothing, and saves nothing."""

    def hooked():
        stack = ExitStack()
        for module in job.model.modules():
            if isinstance(module, (nn.SiLU, nn.Softmax)):
                stack.enter_context(module.register_forward_hook(lambda _, x, y: y * 1))
        return stack

    job.around_forward.append(hooked)


def export(job):
    with ExitStack() as stack:
        for context in job.around_forward:
            stack.enter_context(context())
        job.model = job.call = torch.export.export(job.model, (job.x,)).module()


def compiled(job):
    torch.compiler.reset()
    call = job.call
    job.call = torch.compile(lambda x: call(x), backend="aot_eager")
    job.call(job.x.detach().requires_grad_())  # a graph from before the tools that follow


def checkpointed(job, use_reentrant=False):
    job.call = functools.partial(checkpoint, job.call, use_reentrant=use_reentrant)


def reentrant(job):
    checkpointed(job, use_reentrant=True)


def autocast(job):
    job.around_forward.append(functools.partial(torch.autocast, "cpu", torch.bfloat16))


# In the order in which they are applied, from the inside out.
TOOLS = [lora, offloading, hooks, autocast, export, compiled, checkpointed, reentrant]
PAIRS = [*itertools.combinations(TOOLS, 2), (checkpointed, compiled), (reentrant, compiled)]
# Stock PyTorch cannot export an offloaded model, but an exported one can be offloaded.
PAIRS[PAIRS.index((offloading, export))] = (export, offloading)


def step(make_model, tools, way, dtype):
    """The output with all gradients, and which of our operators gave them."""
    torch.manual_seed(0)
    model = randomized(make_model()).to(dtype)
    job = Job(model, wave(2, 4, 3, 5).to(dtype), model)
    if way == "patch":
        torch_normops.patch(model)
    switched = torch_normops.override if way == "override" else nullcontext

    def forward_and_backward():
        x = job.x.clone().requires_grad_()
        job.model.zero_grad()
        with ExitStack() as stack:
            for context in (switched, *job.around_forward):
                stack.enter_context(context())
            y = job.call(x)
        (y * wave(*y.shape)).sum().backward()
        parameters = dict(job.model.named_parameters())
        gradients = [parameters[name].grad for name in sorted(parameters)]
        return [y.detach(), x.grad, *(grad for grad in gradients if grad is not None)]

    with switched():
        for tool in tools:
            tool(job)
    first = forward_and_backward()
    with calls() as counts:  # with nothing left to compile, which would be counted too
        assert_close(forward_and_backward(), first)
    return first, ours(counts)


@functools.cache
def stock_step(make_model, tools, dtype):
    results, kernels = step(make_model, tools, "stock", dtype)
    assert not kernels
    return results


def distance(results, exact):
    return torch.stack(
        [(a.double() - b).norm() for a, b in zip(results, exact, strict=True)]
    ).norm()


@pytest.mark.fallback
@pytest.mark.parametrize("tools", PAIRS, ids=lambda pair: "+".join(t.__name__ for t in pair))
@pytest.mark.parametrize(
    ("make_model", "way"),
    [
        *itertools.product([Convolutional, Residual, Attending], ["patch", "override"]),
        (Probed, "patch"),
    ],
)
def test_outputs_and_gradients_are_stocks(make_model, tools, way):
    dtype = torch.float32 if autocast in tools else torch.float64
    expected = stock_step(make_model, tools, dtype)
    results, kernels = step(make_model, tools, way, dtype)
    if autocast in tools:
        exact = stock_step(make_model, tools, torch.float64)  # which autocast leaves alone
        assert [result.dtype for result in results] == [result.dtype for result in expected]
        assert distance(results, exact) <= 3 * distance(expected, exact)
    else:
        assert_close(results, expected, rtol=1e-9, atol=1e-9)
    # Compiled code inside a checkpoint is the one place where a patched model keeps PyTorch's ops.
    assert bool(kernels) == ((way, tools) != ("patch", (compiled, checkpointed)))
