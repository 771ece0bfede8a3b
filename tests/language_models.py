"""Tiny causal models of transformers, with random weights."""

import copy
import functools

import torch
from switching import randomized

VOCABULARY = 211
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.5,  # logits large enough for a cap to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 2}
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 3.0},
    "gemma3_text": {},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "mixtral": _ROUTED,
    "granitemoe": {"logits_scaling": 2.0, **_ROUTED},
    "phi": {},  # its head has a bias
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "bloom": {},
    "mamba": {},
}


def tiny(family="llama", **settings):
    """In training mode."""
    return copy.deepcopy(_built(family, **settings))


@functools.cache
def _built(family, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **{**_SIZES, **FAMILIES.get(family, {}), **settings}
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = randomized(transformers.AutoModelForCausalLM.from_config(config)).train()
        if (bias := model.get_output_embeddings().bias) is not None:
            torch.nn.init.normal_(bias)
    return model


def batch():
    tokens = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(1))
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens, "labels": labels}


def step(model, call=None, **options):
    """The output, and the loss with the gradients. The seed gives both sides the same dropout."""
    torch.manual_seed(0)
    model.zero_grad()
    output = (model if call is None else call)(**batch() | options)
    output[0].backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return output, {"loss": output[0].detach(), **grads}


def assert_same_step(results, expected):
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=2e-5)
