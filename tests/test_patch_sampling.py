"""transformers' ``generate`` with ``sampling=True``, against stock."""

import math

import pytest
import torch
from language_models import FAMILIES, VOCABULARY, batch, tiny
from torch.testing import assert_close

from torch_normops import count_calls, patch, unpatch

pytestmark = pytest.mark.models
SETTINGS = [
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 5, "temperature": 0.6, "min_p": 0.2},
    {"top_k": 0, "top_p": 0.8, "temperature": 1.5},
    {"top_k": 0, "top_p": 0.0},
    {"top_k": 0, "min_p": 0.1},
    {"top_k": 1000, "top_p": 0.5},
    {"top_k": 9, "top_p": 0.9, "typical_p": 0.7, "renormalize_logits": True},
    {"top_k": 9, "top_h": 0.5, "temperature": 0.7, "repetition_penalty": 1.3},
    {"top_k": 1, "top_p": 0.1, "num_beams": 2},
    {"top_k": 0, "top_p": 0.01, "num_beams": 2},
]


def sampler(family="llama"):
    model = tiny(family).eval()
    assert "generate" in patch(model, sampling=True).switched
    return model


def generate(model, seed=0, rows=2, **options):
    torch.manual_seed(seed)
    defaults = {"do_sample": True, "max_new_tokens": 4, "min_new_tokens": 4, "top_k": 20}
    return model.generate(batch()["input_ids"][:rows], **defaults | options)


def processors(model, **settings):
    import transformers

    config = transformers.GenerationConfig(do_sample=True, **settings)
    config._eos_token_tensor = None
    return model._get_logits_processor(config, input_ids_seq_length=1, logits_processor=[])


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("kind", ["distinct", "tied", "flat", "masked"])
def test_the_scores_are_stocks_also_among_ties(kind, settings):
    scores = torch.randn(16, 701) * 2
    scores = {
        "distinct": scores,
        "tied": (scores * 4).round() / 4,
        "flat": torch.zeros_like(scores),
        "masked": scores.masked_fill(torch.arange(701) % 200 > 0, -math.inf),
    }[kind]
    tokens = torch.ones(16, 1, dtype=torch.int64)
    expected = processors(tiny(), **settings)(tokens, scores.clone())
    filtered = processors(sampler(), **settings)(tokens, scores)
    assert_close(filtered.sort().values, expected.sort().values)
    # Stock's sort is not stable, so which of the lowest that tie it keeps is arbitrary.
    lowest = expected.nan_to_num(neginf=math.inf).amin(-1, keepdim=True)
    if kind != "distinct":
        filtered, expected = (x.where(x > lowest + 1e-3, 0) for x in (filtered, expected))
    assert_close(filtered, expected)


@pytest.mark.parametrize("level", [-1e9, 1e7, torch.finfo().min])
def test_top_p_keeps_as_many_of_scores_far_from_zero(level):
    scores, tokens = torch.full((1, 701), level), torch.ones(1, 1, dtype=torch.int64)
    kept = processors(sampler(), top_k=0, top_p=0.9)(tokens, scores).isfinite().sum()
    assert kept == math.ceil(0.9 * 701)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_is_drawn_by_us_from_stocks_scores(family):
    options = {"top_p": 0.9, "output_scores": True, "return_dict_in_generate": True}
    model = sampler(family)
    with count_calls() as counts:
        output = generate(model, **options)
    assert counts.calls["sample"] == counts.calls["topk"] == 4
    assert all(type(scores) is torch.Tensor for scores in output.scores)
    assert_close(output.scores[0], generate(tiny(family).eval(), **options).scores[0])
    drawn = torch.stack(output.scores, 1).gather(-1, output.sequences[:, -4:, None])
    assert drawn.isfinite().all()
    assert torch.equal(generate(model, top_p=0.9), output.sequences)


@pytest.mark.parametrize(
    "filters",
    [{"top_p": 0.8}, {"top_k": 0, "top_p": 0.2}, {"typical_p": 0.6}, {"top_k": 0, "min_p": 0.3}],
    ids=str,
)
def test_the_distribution_is_stocks(filters):
    options = {"max_new_tokens": 1, "min_new_tokens": 1, "temperature": 2.0, **filters}
    stock = generate(tiny(), rows=1, output_scores=True, return_dict_in_generate=True, **options)
    expected = 2000 * stock.scores[0][0].softmax(0)
    tokens = generate(sampler(), rows=1, num_return_sequences=2000, **options)[:, -1]
    assert (expected > 0).sum() > 5
    assert ((tokens.bincount(minlength=VOCABULARY) - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_seed_repeats_a_run_and_unpatch_gives_stocks_tokens():
    model = sampler()
    assert torch.equal(generate(model), generate(model))
    assert not torch.equal(generate(model), generate(model, seed=1))
    unpatch(model)
    assert torch.equal(generate(model), generate(tiny().eval()))


def test_by_default_the_tokens_are_stocks():
    model = tiny().eval()
    assert any("sampling=True" in line for line in patch(model).advice)
    assert torch.equal(generate(model), generate(tiny().eval()))


def test_streaming_custom_processors_and_stopping():
    streamed, seen = [], []

    class Streamer:
        put = staticmethod(streamed.append)

        def end(self):
            streamed.append(None)

    def only_odd(input_ids, scores):
        seen.append(scores)
        return scores.masked_fill(torch.arange(VOCABULARY) % 2 == 0, -math.inf)

    def after_three(input_ids, scores):
        return torch.tensor([input_ids.size(1) == 9 + 3])

    options = {"logits_processor": [only_odd], "stopping_criteria": [after_three]}
    tokens = generate(sampler(), rows=1, streamer=Streamer(), **options)[0, 9:]
    assert (tokens % 2).tolist() == [1, 1, 1]
    assert streamed[-1] is None
    assert torch.equal(torch.cat(streamed[1:-1]), tokens)
    assert all(scores.isfinite().sum() == VOCABULARY - 1 for scores in seen)  # not filtered yet


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": False, "top_k": None},
        {"do_sample": False, "top_k": None, "num_beams": 3},
        {"num_beams": 3, "top_p": 0.9},
        {"prompt_lookup_num_tokens": 2, "rows": 1},
    ],
    ids=["greedy", "beams", "sampled beams", "prompt lookup"],
)
def test_other_decoding_methods_give_stocks_tokens(options):
    assert torch.equal(generate(sampler(), **options), generate(tiny().eval(), **options))


def test_speculative_decoding():
    options = {"rows": 1, "top_k": 1}
    tokens = generate(sampler(), assistant_model=sampler("qwen2"), **options)
    assert torch.equal(tokens, generate(tiny().eval(), **options))


def test_through_a_peft_wrapper():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny(), config).eval()
    assert "base_model.model.generate" in patch(model, sampling=True).switched
    with count_calls() as counts:
        generate(model)
    assert counts.calls["sample"] == 4


def test_nan_is_refused_as_in_stock():
    model = sampler()
    model.lm_head.weight.data[7] = math.nan
    with pytest.raises(RuntimeError, match="NaN"):
        generate(model)


def test_a_model_with_its_own_loop_is_left():
    model = tiny()
    model.__class__ = type("Own", (type(model),), {"_sample": lambda *args, **kwargs: None})
    assert patch(model, sampling=True).skipped == {"generate": "it has a way of its own to sample"}
