"""filter_logits and sample."""

import math

import pytest
import torch
from selection_checks import check_filter, check_sample
from support import allocations, ops, threads, views_like, wave
from test_topk import ROWS

from torch_normops import functional, random
from torch_normops._philox import philox

INF = math.inf
SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.7, 50, 0.9, 0.0),
    (1.5, 0, 0.9, 0.0),
    (1.0, 900, 0.5, 0.05),
    (2.0, 7, 1.0, 0.0),
    (0.0, 5, 0.5, 0.5),
]


@pytest.mark.parametrize("kind", ROWS)
def test_kinds_of_rows(kind, dtype, device):
    x = (ROWS[kind](2, 5003) * 3).to(dtype)
    for settings in SETTINGS:
        check_filter(x, *settings)
        check_sample(x, *settings)


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 100, 513])
def test_short_rows(length, dtype, device):
    x = torch.randn(9, length).to(dtype)
    for settings in SETTINGS:
        check_filter(x, *settings)
        check_sample(x, *settings)


def test_any_layout(device):
    for x in views_like(torch.randn(2, 3, 40)):
        check_filter(x, 0.7, 9, 0.9)
        check_sample(x, 0.7, 9, 0.9)


@pytest.mark.parametrize(("top_p", "count"), [(0.7, 2), (0.76, 4), (1e-9, 1), (0.0, 1), (1.0, 4)])
def test_top_p_keeps_ties_together(top_p, count, device):
    logits = torch.tensor([1 / 8, 1 / 2, 1 / 4, 1 / 8]).log()
    assert functional.filter_logits(logits, top_p=top_p).isfinite().sum() == count


@pytest.mark.kernel
def test_min_p_at_the_ends_of_precision():
    next_door = torch.tensor([1e5, math.nextafter(1e5, 0)], dtype=torch.float64)
    assert functional.filter_logits(next_door, temperature=1e-12, min_p=1e-4)[1] == -INF
    subnormal_peak = torch.tensor([-1, -1e-40, -2])
    torch.set_flush_denormal(True)
    try:
        assert functional.sample(subnormal_peak, min_p=1.0) == 1
    finally:
        torch.set_flush_denormal(False)


def test_a_setting_for_each_row(device):
    x, seeds = torch.randn(len(SETTINGS), 1000) * 3, torch.arange(len(SETTINGS))
    names = "temperature", "top_k", "top_p", "min_p"
    columns = {
        name: torch.tensor(values, dtype=torch.int32 if name == "top_k" else torch.float64)
        for name, values in zip(names, zip(*SETTINGS, strict=True), strict=True)
    }
    filtered = functional.filter_logits(x, **columns)
    tokens = functional.sample(x, seed=seeds, **columns)
    for i, settings in enumerate(SETTINGS):
        own = dict(zip(names, settings, strict=True))
        assert torch.equal(filtered[i], functional.filter_logits(x[i], **own))
        assert tokens[i] == functional.sample(x[i], seed=seeds[i], **own)


def test_the_stream_never_changes(dtype, device):
    """Every instruction set and device runs this, on values that each dtype holds exactly."""
    x = (wave(4, 3000) * 64).round().div(16).to(device, dtype)
    by_row = functional.sample(x, seed=torch.tensor([0, 1, -1, 2**62]), step=2**33 + 5, top_p=0.9)
    assert by_row.tolist() == [1249, 2101, 1615, 1468]
    assert functional.sample(x, seed=(1, 2), temperature=1.5).tolist() == [2928, 2989, 1265, 2223]


def test_two_integers_give_each_row_a_seed():
    x, seeds = torch.randn(2, 3, 500), random.key_counter((7, 8))[0] + torch.arange(6).view(2, 3)
    assert torch.equal(functional.sample(x, seed=(7, 8)), functional.sample(x, seed=seeds))


@pytest.mark.kernel
def test_a_token_depends_on_its_row_and_seed_alone():
    x, seeds, order = torch.randn(40, 3000), torch.arange(40), torch.randperm(40)[:25]
    with threads(1):
        tokens = functional.sample(x, seed=seeds, top_p=0.9)
    with threads(3):
        assert torch.equal(functional.sample(x[order], seed=seeds[order], top_p=0.9), tokens[order])


def test_pytorchs_generators_repeat_a_run(device):
    def draws(**keywords):
        return torch.stack([functional.sample(torch.zeros(4, 999), **keywords) for _ in range(2)])

    torch.manual_seed(5)
    first = draws()
    assert first.unique().numel() == 8
    state = torch.get_rng_state()
    assert torch.equal(draws(generator=torch.Generator(device).manual_seed(5)), first)
    assert torch.equal(torch.get_rng_state(), state)


def is_plausible(tokens, p):
    """By a chi-square test, which a right sampler fails once in 10,000 seeds."""
    expected = p.double() * tokens.numel()
    statistic = ((tokens.flatten().bincount(minlength=len(p)) - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(p) - 1) / 2), statistic / 2) > 1e-4


@pytest.mark.parametrize("bias", [0, 0.03], ids=["right", "with a planted bias"])
def test_the_distribution(bias):
    logits = torch.tensor([0, 1, 1, -1, 0.5, -3, 1, 2, -9, -9])
    p = (logits[:8].double() / 1.5).softmax(0)
    logits[4] += 1.5 * math.log1p(bias)
    tokens = functional.sample(logits.expand(10**6, -1), temperature=1.5, top_k=8, seed=(1, 2))
    assert is_plausible(tokens, p) == (bias == 0)


@pytest.mark.parametrize("shared", [0, 0.03], ids=["right", "with planted copies"])
@pytest.mark.parametrize("between", ["rows", "steps"])
def test_independence(between, shared):
    logits, seeds = torch.arange(4.0).div(2).expand(10**5, -1), torch.arange(10**5) * 2
    first = functional.sample(logits, seed=seeds)
    second = functional.sample(
        logits, seed=seeds + (between == "rows"), step=int(between == "steps")
    )
    second = second.where(torch.rand(10**5) >= shared, first)
    p = logits[0].double().softmax(0)
    assert is_plausible(4 * first + second, p.outer(p).flatten()) == (shared == 0)


def test_a_long_thin_tail_is_drawn_just_when_the_noise_points_at_it(device):
    """A million tokens of 2e-8 beside one of 1. These seeds' noise is on both sides of its edge."""
    logits = torch.full([10**6 + 1], math.log(2e-8))
    logits[0] = 0
    seeds = torch.arange(10**6)
    _, high, _, _ = philox(seeds, [torch.zeros_like(seeds)] * 4)
    past_edge = high.double() / 2**32 - 1 / 1.02
    chosen = torch.stack([(past_edge - offset).abs().argmin() for offset in (-4e-6, 4e-6)])
    assert (functional.sample(logits.expand(2, -1), seed=chosen) > 0).tolist() == [False, True]


@pytest.mark.parametrize("bias", [0, 0.05], ids=["right", "with a planted bias"])
def test_the_rate_of_a_tail(bias):
    logits = torch.full([257], math.log(0.1 / 256 * (1 + bias)))
    logits[0] = 0
    tokens = functional.sample(logits.expand(2 * 10**5, -1), seed=(3, 4))
    assert is_plausible(tokens.clamp_max(1), torch.tensor([1, 0.1]) / 1.1) == (bias == 0)


def test_a_float16_one_hot_gives_no_other_token():
    logits = torch.eye(1, 50_000).half().roll(77).log().expand(4000, -1)
    assert functional.sample(logits).unique().tolist() == [77]


@pytest.mark.parametrize("row", [[0, math.nan], [0, INF], [-INF, -INF]], ids=str)
@pytest.mark.parametrize("settings", [{}, {"top_k": 1}, {"temperature": 0}], ids=str)
@pytest.mark.kernel
def test_a_row_that_cannot_be_drawn_from(row, settings):
    logits = torch.tensor([[0, 1], row])
    with pytest.raises(RuntimeError, match="row 1 of logits cannot be drawn from"):
        functional.sample(logits, **settings)
    unfiltered = functional.filter_logits(logits, **settings)[1]
    torch.testing.assert_close(unfiltered, logits[1], equal_nan=True)


@pytest.mark.parametrize("function", [functional.sample, functional.filter_logits])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1.0, math.nan, INF, 1e-20)],
        *[(name, value) for name in ("top_p", "min_p") for value in (-0.1, 1.5, math.nan)],
        ("top_k", -1),
    ],
)
def test_a_setting_out_of_range(function, name, value):
    with pytest.raises(RuntimeError, match=f"{name} must be .*, but got"):
        function(torch.zeros(2, 3), **{name: value})
    with pytest.raises(RuntimeError, match=f"{name} must be .* in row 1"):
        function(torch.zeros(2, 3), **{name: torch.tensor([1, value])})


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"top_p": None}, TypeError, "top_p must be a number"),
        ({"top_k": torch.ones(2)}, RuntimeError, "must hold integers"),
        ({"top_p": torch.ones(3)}, RuntimeError, "a value for each row"),
        ({"seed": torch.tensor(1)}, RuntimeError, "a value for each row"),
        ({"seed": torch.ones(2)}, RuntimeError, "seeds must be int64"),
        ({"seed": 1}, TypeError, "a sequence of integers"),
        ({"seed": (1, 2), "generator": torch.Generator()}, ValueError, "either seed or generator"),
        ({"step": -1}, RuntimeError, "step must be 0 or more"),
    ],
)
def test_other_mistakes(keywords, error, message):
    with pytest.raises(error, match=message):
        functional.sample(torch.zeros(2, 3), **keywords)


def test_no_rows_or_no_tokens():
    assert functional.sample(torch.zeros(0, 3)).shape == (0,)
    assert functional.filter_logits(torch.zeros(2, 0), top_k=1).shape == (2, 0)
    with pytest.raises(IndexError, match="must have a token"):
        functional.sample(torch.zeros(2, 0))


@pytest.mark.kernel
def test_scratch_is_one_row_and_a_slice_is_not_copied():
    logits = torch.randn(16, 2, 50_000).bfloat16()[:, -1]
    assert sum(allocations(lambda: functional.sample(logits, top_p=0.9))) < 1.01 * 4 * 50_000
    assert sum(allocations(lambda: ops.topk(logits, 50))) < 4 * 50_000


def test_one_graph_serves_every_step_and_batch():
    def step(logits, number):
        values = functional.topk(logits, 3).values
        tokens = functional.sample(logits, top_p=0.9, seed=(1, 2), step=number)
        return values, tokens, functional.filter_logits(logits, top_k=5)

    torch._dynamo.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for number in (2, 3, 4):
            x = torch.randn(number + 5, 100)
            torch.testing.assert_close(compiled(x, number), step(x, number))
    unseeded = torch.compile(functional.sample, backend="aot_eager", fullgraph=True)
    assert not torch.equal(unseeded(x * 0), unseeded(x * 0))


def test_vmap_draws_apart_for_each_member():
    tokens = torch.vmap(functional.sample, randomness="different")(torch.zeros(5, 2, 10**4))
    assert tokens.unique().numel() == 10
