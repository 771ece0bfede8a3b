"""The loss of transformers' causal models, by default and with ``loss=True``, against stock."""

import copy
import gc
import inspect
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from language_models import FAMILIES, VOCABULARY, assert_same_step, batch, step, tiny
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_normops import count_calls, override, patch, unpatch
from torch_normops._patch.language.deferred import DeferredLogits

pytestmark = pytest.mark.models
either_way = pytest.mark.parametrize("loss", [False, True], ids=["default", "no logits"])


def patched(model, **keywords):
    patch(model, **keywords)
    return model


def with_lora(model, *targets):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def assert_follows(model, stock, has_logits, call=None, **options):
    """Returns the counts."""
    with count_calls() as counts:
        output, results = step(model, call, **options)
    expected_output, expected = step(stock, **options)
    assert_same_step(results, expected)
    assert_same_step(output.logits, expected_output.logits if has_logits else None)
    assert ("_linear_log_probs_backward" in counts.calls) != has_logits
    return counts


@either_way
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_are_stocks(family, loss):
    model = tiny(family)
    report = patch(model, loss=loss)
    assert not report.skipped
    assert ("forward" in report.switched) == loss
    assert any("loss=True" in line for line in report.advice) != loss
    counts = assert_follows(model, tiny(family), has_logits=not loss)
    assert "log_probs" in counts.calls
    assert not counts.fallbacks


@either_way
@pytest.mark.parametrize("way", ["weights", "autocast"])
def test_bfloat16_is_as_near_to_float32_as_stock(way, loss):
    def error(model):
        with torch.autocast("cpu", enabled=way == "autocast"):
            results = step(model.bfloat16() if way == "weights" else model)[1]
        assert results["loss"].dtype == torch.float32
        return torch.stack([torch.dist(results[name].float(), exact[name]) for name in exact]).sum()

    exact = step(tiny("gemma2"))[1]
    assert error(patched(tiny("gemma2"), loss=loss)) <= 2 * error(tiny("gemma2"))


@either_way
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": torch.arange(18).view(2, 9), "ignore_index": 5},
        {"shift_labels": torch.arange(6).view(2, 3), "logits_to_keep": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_options_of_the_loss(options, loss):
    assert_follows(patched(tiny(), loss=loss), tiny(), not loss, **options)


@either_way
@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)], ids=["mean", "int", "tensor"])
def test_a_batch_without_targets_has_zero_gradients(count, loss):
    options = {"labels": torch.full((2, 9), -100), "num_items_in_batch": count}
    results = step(patched(tiny(), loss=loss), **options)[1]
    assert_close(results, step(tiny(), **options)[1], equal_nan=True)


@pytest.mark.parametrize("context", [nullcontext(), torch.device("cpu")], ids=["plain", "a mode"])
@pytest.mark.parametrize("change", [lambda z: z.div_(2), lambda z: z.data.zero_()])
def test_the_logits_may_be_changed_before_the_backward_pass(change, context):
    model = patched(tiny())

    def call(**inputs):
        with context:
            output = model(**inputs)
        change(output.logits)
        return output

    assert_same_step(step(model, call)[1], step(tiny())[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_ordinary_step_does_not_copy_the_logits(dtype):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        logits = step(patched(tiny().to(dtype)))[0].logits
    (kept,) = (tensor for tensor in saved if tensor.numel() == logits.numel())
    assert torch._C._data_address(kept) == torch._C._data_address(logits)


def test_logits_in_memory_that_cannot_be_copied_on_write():
    def gradient(model):
        logits = torch.linspace(0, 9, 18 * VOCABULARY).share_memory_().requires_grad_()
        loss = model.loss_function(logits, batch()["labels"], VOCABULARY)
        logits.data.zero_()
        return torch.autograd.grad(loss, logits)

    assert_same_step(gradient(patched(tiny())), gradient(tiny()))


@either_way
def test_a_forward_of_the_users_own_is_neither_rehearsed_nor_deferred(loss):
    calls = []

    class Own(type(tiny())):
        def forward(self, input_ids, labels):
            calls.append(input_ids)
            logits = self.lm_head(self.model(input_ids)[0])
            if torch.is_tensor(logits):
                logits = logits / 2
            return [self.loss_function(logits, labels, VOCABULARY)]

    model, stock = tiny(), tiny()
    model.__class__ = stock.__class__ = Own
    report = patch(model, loss=loss)
    assert not calls
    assert "loss_function" in report.switched
    assert (
        list(report.skipped.values()) == ["it has a forward that is not transformers' own"] * loss
    )
    assert_same_step(step(model)[1], step(stock)[1])


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_tuple_keeps_its_positions(family):
    output, _ = step(patched(tiny(family), loss=True), return_dict=False)
    assert output[1] is None
    assert len(output) == len(step(tiny(family), return_dict=False)[0])


def test_evaluation_and_calls_without_labels_get_logits():
    model, stock = patched(tiny("gemma2"), loss=True), tiny("gemma2")
    tokens = batch()["input_ids"]
    assert_same_step(model(tokens).logits, stock(tokens).logits)
    assert_follows(model.eval(), stock.eval(), has_logits=True)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("target", ["q_proj", "lm_head"])
def test_lora(target, is_late):
    model = with_lora(patched(tiny(), loss=True) if is_late else tiny(), target)
    stock, is_on_head = with_lora(tiny(), target), target == "lm_head"
    if is_late:
        assert bool(assert_follows(model, stock, is_on_head).fallbacks) == is_on_head
    skipped = {"base_model.model.forward": "it has a head that is no plain nn.Linear"}
    assert patch(model, loss=True).skipped == (skipped if is_on_head else {})
    assert "log_probs" in assert_follows(model, stock, is_on_head).calls


def test_a_hook_on_the_head_sees_and_changes_the_logits():
    model, stock = patched(tiny(), loss=True), tiny()
    hooks = [m.lm_head.register_forward_hook(lambda *call: call[2] * 2) for m in (model, stock)]
    counts = assert_follows(model, stock, has_logits=True)
    assert counts.fallbacks == {("loss=True", "a head with hooks"): 1}
    assert patch(model).skipped == {"forward": "it has a head with hooks"}
    for hook in hooks:
        hook.remove()
    assert_follows(model, stock, has_logits=False)


def test_a_z_loss_keeps_its_logits():
    def bamba(coefficient):
        sizes = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4}
        return tiny("bamba", z_loss_coefficient=coefficient, use_cache=False, **sizes)

    model = bamba(0.1)
    assert "does more with its logits" in patch(model, loss=True).skipped["forward"]
    assert_follows(model, bamba(0.1), has_logits=True)

    model = patched(bamba(0.0), loss=True)
    model.z_loss_coefficient = 0.1
    with count_calls() as counts:
        assert_same_step(step(model)[1], step(bamba(0.1))[1])
    assert counts.fallbacks["loss=True", "a forward that uses its logits"] == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z * -2,
        lambda z: 1 - z[..., :2],
        lambda z: torch.tanh(torch.tanh(z / 2).float()),
        lambda z: torch.cat([z * 3, z], -1),
        lambda z: torch.ones(3) * z,
        lambda z: (z.add_(1), z / 2)[1],
    ],
)
def test_any_other_use_builds_the_logits(use):
    head, hidden = torch.nn.Linear(4, 3), torch.randn(2, 4)
    assert torch.equal(use(DeferredLogits(head, hidden)), use(head(hidden)))


@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("place", ["instance", "class", "mapping", "functional"])
def test_a_replaced_loss_still_runs(place, is_late, monkeypatch):
    from transformers.loss.loss_utils import LOSS_MAPPING

    def other(logits, *args, **kwargs):
        return logits.square().mean()

    model, stock = patched(tiny(), loss=True) if is_late else tiny(), tiny()
    if place == "instance":
        model.loss_function = stock.loss_function = other
    elif place == "class":
        monkeypatch.setattr(type(model), "loss_function", staticmethod(other))
    elif place == "mapping":
        monkeypatch.setitem(LOSS_MAPPING, "ForCausalLM", other)
    else:
        monkeypatch.setattr(F, "cross_entropy", other)
    assert patch(model, loss=True).skipped.keys() == {"loss_function", "forward"}
    assert_follows(model, stock, has_logits=True)
    unpatch(model)
    assert torch.equal(step(model)[1]["loss"], step(stock)[1]["loss"])


def test_a_model_with_a_loss_of_its_own_is_left():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    model = tiny("bart", **sizes)
    assert patch(model).skipped == {"loss_function": "its forward does not call loss_function"}
    assert_follows(model, tiny("bart", **sizes), has_logits=True)


def test_an_unknown_version_keeps_stocks_path(monkeypatch):
    stored, model = pickle.dumps(patched(tiny(), loss=True)), tiny()
    monkeypatch.setattr("transformers.__version__", "9.1.0")
    report = patch(model, loss=True, sampling=True)
    assert report.skipped.keys() == {"loss_function", "forward", "generate"}
    assert "transformers 9.1.0 is not a known version" in str(report)
    for either in (model, pickle.loads(stored)):
        assert "log_probs" not in assert_follows(either, tiny(), has_logits=True).calls


def test_the_keywords_elsewhere():
    assert "changed nothing" in str(patch(torch.nn.LayerNorm(2), loss=True))
    with pytest.raises(TypeError, match="sampling must be True or False, but got 'no'"):
        patch(tiny(), sampling="no")


def test_patching_runs_no_hook_and_draws_nothing():
    model, state = tiny(), torch.get_rng_state()
    seen = []
    for module in model.modules():
        if module is not model.lm_head:
            module.register_forward_pre_hook(lambda *call: seen.append(call))
    assert "forward" in patch(model, loss=True).switched
    assert not seen
    assert torch.equal(state, torch.get_rng_state())


@either_way
def test_copies_are_patched_and_independent(loss, tmp_path):
    model, stock = patched(tiny(), loss=loss, sampling=True), tiny()
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    model.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    unpatch(model)
    assert vars(model).keys() == vars(stock).keys()
    assert not assert_follows(model, stock, has_logits=True).calls
    for twin in twins:
        assert "log_probs" in assert_follows(twin, stock, not loss).calls
        assert "generate" in patch(twin).switched


def test_a_patched_model_is_freed_without_the_collector():
    model = patched(tiny(), loss=True, sampling=True)
    gc.disable()
    try:
        reference = weakref.ref(model.lm_head.weight)
        del model
        assert reference() is None
    finally:
        gc.enable()


@either_way
@pytest.mark.parametrize("change", ["unpatch", "hook"])
def test_a_checkpoint_around_the_model_repeats_its_route(change, loss):
    model = patched(tiny(use_cache=False), loss=loss)

    def call(**inputs):
        value = checkpoint(lambda: model(**inputs).loss, use_reentrant=False)
        if change == "unpatch":
            unpatch(model)
        else:
            model.lm_head.register_forward_hook(lambda *call: None)
        return (value,)

    assert_same_step(step(model, call)[1], step(tiny())[1])


@pytest.mark.fallback
def test_beside_override():
    with override():
        assert_follows(patched(tiny(), loss=True), tiny(), has_logits=False)


@either_way
def test_compiling_gives_one_graph(loss):
    torch.compiler.reset()
    model = patched(tiny("gemma2"), loss=loss)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    step(model, compiled)
    counts = assert_follows(model, tiny("gemma2"), not loss, compiled)
    assert "log_probs" in counts.calls


@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
def test_offloading(is_late):
    import accelerate

    model = patched(tiny(), loss=True) if is_late else tiny()
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert patch(model, loss=True).skipped == {"forward": "it has a head with hooks"}
    with torch.no_grad(), count_calls() as counts:
        assert_same_step(model(**batch()).loss, tiny()(**batch()).loss)
    assert "log_probs" in counts.calls


def trained(model, folder, bf16=False):
    """What the real Trainer logs."""
    import transformers

    tokens = torch.randint(3, VOCABULARY, (8, 9), generator=torch.Generator().manual_seed(0))
    # Unequal counts of targets show whether accumulation weighs the batches as stock does.
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(9) < i, -100)}
        for i, row in enumerate(tokens)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_steps=4,
        learning_rate=0.01,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=4,
        bf16=bf16,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda result: {"logit": abs(result.predictions).mean()},
    )
    trainer.train()
    keys = "loss", "grad_norm", "eval_loss", "eval_logit"
    logged = [float(log[key]) for log in trainer.state.log_history for key in keys if key in log]
    assert len(logged) == 12
    return torch.tensor(logged)


@either_way
@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
def test_the_trainer(has_lora, loss, tmp_path):
    model, stock = (with_lora(tiny(), "q_proj", "up_proj") if has_lora else tiny() for _ in "12")
    with count_calls() as counts:
        logged = trained(patched(model, loss=loss), tmp_path)
    assert_close(logged, trained(stock, tmp_path), rtol=1e-4, atol=0)
    assert counts.calls["_linear_log_probs_backward"] == 8 * loss
    assert counts.calls["log_probs"] >= 8 + 2


def test_the_trainer_in_mixed_precision_is_as_near_to_float32_as_stock(tmp_path):
    # With the usual large weights, one rounding sends even stock's run another way.
    exact, stock, model = (tiny(initializer_range=0.1) for _ in range(3))
    exact, stock = trained(exact, tmp_path), trained(stock, tmp_path, bf16=True)
    with count_calls() as counts:
        logged = trained(patched(model, loss=True), tmp_path, bf16=True)
    assert torch.dist(logged, exact) <= 2 * torch.dist(stock, exact)
    assert counts.calls["_linear_log_probs_backward"] == 8
