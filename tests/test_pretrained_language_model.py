"""DistilGPT2 with its real weights, which are downloaded."""

import copy

import pytest
import torch
from selection_checks import check_filter
from torch.testing import assert_close

from torch_normops import count_calls, patch

pytestmark = pytest.mark.models
NAME = "distilbert/distilgpt2"
TEXT = "The keeper climbed the stairs at dusk, trimmed the wick, and counted seven green ships."


@pytest.fixture(scope="module")
def pretrained():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(NAME)


@pytest.fixture(scope="module")
def tokens():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids


def test_fine_tuning_follows_stocks_loss_curve_and_the_samples_show_it(pretrained, tokens):
    def losses(model):
        torch.manual_seed(0)  # the same dropout
        trained = model.train().requires_grad_(False).transformer.h[-2:].requires_grad_()
        optimizer = torch.optim.AdamW(trained.parameters(), 1e-3, fused=True)
        curve = []
        for _ in range(6):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.detach())
        return torch.stack(curve)

    model, expected = copy.deepcopy(pretrained), losses(copy.deepcopy(pretrained))
    assert expected[-1] < expected[0] / 4
    assert not patch(model, loss=True, sampling=True).skipped
    with count_calls() as counts:
        assert_close(losses(model), expected, rtol=0, atol=1e-3)
        options = {"do_sample": True, "top_k": 50, "top_p": 0.9, "num_return_sequences": 4}
        samples = model.eval().generate(tokens[:, :-4], max_new_tokens=4, **options)
    assert (samples == tokens).all(1).any()
    assert (counts.calls["_linear_log_probs_backward"], counts.calls["sample"]) == (6, 4)
    assert not counts.fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_filters_keep_what_a_float64_sort_keeps(pretrained, tokens, dtype):
    with torch.no_grad():
        logits = pretrained(tokens).logits[0, ::3].to(dtype)
    for settings in [(1.0, 50, 0.9, 0.0), (0.7, 0, 0.95, 0.0), (1.5, 0, 0.99, 0.001)]:
        kept = check_filter(logits, *settings).sum(-1)
        assert 1 < kept.max() < logits.size(-1)
