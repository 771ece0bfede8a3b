"""Fine-tunes a causal language model on a text file, with LoRA."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_normops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="the file to learn from")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--tokens", type=int, default=512, help="in each step")
parser.add_argument("--output", help="a folder to save the adapter in")
options = parser.parse_args()

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(options.model)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).train()
print(torch_normops.patch(model, loss=True))

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer(options.text.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
# A passage of one token has nothing to predict.
passages = [part for part in tokens.split(options.tokens, dim=1) if part.size(1) > 1]
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
for step in range(options.steps):
    passage = passages[step % len(passages)]
    loss = model(input_ids=passage, labels=passage).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.3f}")
if options.output:
    model.save_pretrained(options.output)
