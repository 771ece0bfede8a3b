"""A module's own forward is fused where its source shows that only the activation sees the norm."""

import copy
import functools
import pickle
import runpy

import pytest
import torch
from support import wave
from switching import calls, ours, randomized
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_normops import patch, unpatch

X = wave(2, 4, 5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act, self.other = nn.GroupNorm(2, 4), nn.SiLU(), nn.Tanh()
        self.mode, self.absent = "plain", None

    def set_up(self, name):
        setattr(self, name, self.other)

    def forward(self, x):
        y = self.norm(x)
        y = self.act(y)
        return y + self.act(x)


def counted(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        assert isinstance(self, Block)
        self.count = 1
        return forward(self, x)

    return wrapper


class Fusable:
    def nested(self, x):
        return self.other(self.act(self.norm(x)))

    def renamed(self, x):
        y = self.norm(x)
        z = self.act(y)
        return z + x

    def in_branches(self, x):
        if x.dim() == 3:
            x = x.contiguous()
            y = self.norm(x)
        else:
            y = self.norm(x[None], "more")
        y = self.other(self.act(y))
        return y * 2

    def by_settings(self, x):
        x = self.norm(x)
        if self.mode == "shifted":
            x = x + 1
        if self.absent is not None:
            x = self.absent(x)
        return self.act(x)

    def in_a_loop(self, x):
        for _ in range(2):
            x = self.norm(x)
            x = self.act(x)
        return x

    decorated = counted(torch.enable_grad()(nested))


class Unfusable:
    def used_again(self, x):
        y = self.norm(x)
        z = self.act(y)
        return z + y

    def updated(self, x):
        y = self.norm(x)
        z = self.act(y)
        y += 1
        return z

    def used_twice_at_once(self, x):
        x = self.norm(x)
        return self.act(x) + x

    def not_at_every_call(self, x):
        return self.act(self.norm(x)) + self.norm(x)

    def by_two_modules(self, x):
        return self.act(self.norm(x)) + self.other(self.norm(x))

    def only_in_a_branch(self, x):
        x = self.norm(x)
        if x.dim() == 2:
            x = self.act(x)
        return x

    def in_the_next_round(self, x):
        y = x
        for _ in range(2):
            x = x + y
            y = self.norm(x)
            x = self.act(y)
        return x

    def captured(self, x):
        def peek():
            return x

        x = self.norm(x)
        x = peek() + self.act(x)
        return x

    def repeated(self, x):
        x = self.norm(x)
        return sum([self.act(x).mul_(2) for _ in range(2)])

    def reading_the_norm(self, x):
        return self.act(self.norm(x)) * self.norm.num_groups

    def handing_the_activation_on(self, x):
        return self.act(self.norm(x)) * isinstance(self.act, nn.SiLU)

    def handing_itself_on(self, x):
        return self.act(self.norm(x)) * isinstance(self, Block)

    def assigning(self, x):
        self.mode = "called"
        return self.act(self.norm(x))

    def with_super(self, x):
        return self.act(self.norm(x)) * len(super().__repr__()) if x is None else x

    without_source = eval("lambda self, x: self.act(self.norm(x))")


def forwards(group):
    named = {name: f for name, f in vars(group).items() if not name.startswith("_")}
    return pytest.mark.parametrize("forward", named.values(), ids=named.keys())


def with_stock(forward):
    block = randomized(type("Custom", (Block,), {"forward": forward})())
    stock = copy.deepcopy(block)
    return block, stock, patch(block)


@forwards(Fusable)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_it_is_fused(forward, is_compiled):
    torch.compiler.reset()
    block, stock, report = with_stock(forward)
    assert report.fused == {"norm": "silu"}
    run = torch.compile(block, backend="eager", fullgraph=True) if is_compiled else block
    assert_close(run(X), stock(X))
    with calls() as counts:
        run(X)
    assert ours(counts)
    assert "aten::silu" not in counts


@forwards(Unfusable)
def test_it_is_only_switched(forward):
    block, stock, report = with_stock(forward)
    assert (report.switched, report.fused) == (("norm",), {})
    assert_close(block(X), stock(X))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("name", "value"), [("mode", "shifted"), ("absent", nn.Tanh())])
def test_a_setting_may_change_the_branch_later(name, value, is_compiled):
    torch.compiler.reset()
    block, stock, _ = with_stock(Fusable.by_settings)
    run = torch.compile(block, backend="eager", fullgraph=True) if is_compiled else block
    run(X)
    for either in (block, stock):
        setattr(either, name, value)
    assert_close(run(X), stock(X))


@pytest.mark.parametrize("name", ["norm", "act", "absent"])
def test_a_method_may_change_the_block_during_the_call(name):
    def forward(self, x):
        self.set_up(name)
        x = self.norm(x)
        if self.absent is not None:
            x = self.absent(x)
        return self.act(x)

    block, stock, report = with_stock(forward)
    assert report.fused
    assert_close(block(X), stock(X))


def test_a_subclass_that_only_adds_a_decorator_stays_fused():
    block, stock, _ = with_stock(Fusable.nested)
    block.__class__ = type("Counted", (type(block),), {"forward": counted(Fusable.nested)})
    with calls() as counts:
        y = block(X)
    assert_close(y, stock(X))
    assert block.count == 1
    assert "aten::silu" not in counts


def test_a_file_that_was_edited_after_its_import_is_not_believed(tmp_path):
    file = tmp_path / "edited.py"
    file.write_text("def forward(self, x):\n    return self.act(y := self.norm(x)) + y\n")
    forward = runpy.run_path(str(file))["forward"]
    file.write_text("def forward(self, x):\n    return self.act(self.norm(x))\n")
    block, stock, report = with_stock(forward)
    assert not report.fused
    assert_close(block(X), stock(X))


def test_a_forward_that_is_reloaded_in_place(monkeypatch):
    block, stock, _ = with_stock(Fusable.nested)
    monkeypatch.setattr(Fusable.nested, "__code__", Unfusable.used_again.__code__)
    assert_close(block(X), stock(X))


def test_a_pickle_is_fused():
    block = Block()
    patch(block)
    with calls() as counts:
        pickle.loads(pickle.dumps(block))(X)
    assert counts["aten::silu"] == 1


def test_unpatch_between_the_passes_of_a_decorators_checkpoint():
    def checkpointed(forward):
        return functools.wraps(forward)(
            lambda *args: checkpoint(forward, *args, use_reentrant=False)
        )

    def gradient(block):
        loss = block(x := X.clone().requires_grad_()).square().sum()
        unpatch(block)
        return torch.autograd.grad(loss, x)

    block, stock, report = with_stock(checkpointed(Fusable.nested))
    assert report.fused
    assert_close(gradient(block), gradient(stock))
