"""Language models in their real shapes with random weights, sampling and taking a LoRA step."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import torch_normops

_FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
SHAPES = {
    "gemma": ("Gemma-3-270M", ("gemma3_text", 262144, 640, 2048, 18, 4, 1, 256)),
    "qwen": ("Qwen2.5-0.5B", ("qwen2", 151936, 896, 4864, 24, 14, 2, 64)),
}
_SMALL = {"vocab_size": 2000, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_PROMPTS, _PROMPT_TOKENS = 8, 8


def usual_dtype(device: str) -> str:
    """Without instructions for bfloat16, its products would swamp everything else."""
    if device == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported() else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


@dataclass(frozen=True)
class Job:
    title: str
    model: Any
    prompts: Tensor
    new_tokens: int
    text: Tensor  # to train on

    @classmethod
    def build(cls, name: str, small: bool, dtype: torch.dtype, device: str) -> "Job":
        title, shape = SHAPES[name]
        settings = dict(zip(_FIELDS, shape, strict=True)) | (_SMALL if small else {})
        config = transformers.AutoConfig.for_model(
            **settings, tie_word_embeddings=True, eos_token_id=None
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        new_tokens, length = (2, 64) if small else (16, 512)
        return cls(
            title,
            model.to(device).eval(),
            torch.randint(1, config.vocab_size, (_PROMPTS, _PROMPT_TOKENS), device=device),
            new_tokens,
            torch.randint(1, config.vocab_size, (1, length), device=device),
        )

    def switched(self) -> "Job":
        """A copy that runs our kernels."""
        model = copy.deepcopy(self.model)
        torch_normops.patch(model, loss=True, sampling=True)
        return replace(self, model=model)

    def with_lora(self) -> "Job":
        """It changes the model in place. PEFT's defaults adapt the queries and values at rank 8."""
        config = peft.LoraConfig(task_type="CAUSAL_LM")
        return replace(self, model=peft.get_peft_model(self.model, config).train())

    def sample(self) -> Tensor:
        return self._generate(do_sample=True, top_k=50, top_p=0.9)

    def decode_greedily(self) -> Tensor:
        return self._generate(do_sample=False)

    def backpropagate(self) -> None:
        self.model.zero_grad()
        self.model(input_ids=self.text, labels=self.text, use_cache=False).loss.backward()

    def _generate(self, **options: Any) -> Tensor:
        return self.model.generate(self.prompts, max_new_tokens=self.new_tokens, **options)
