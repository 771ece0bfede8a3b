"""Samples continuations of a prompt from a causal language model."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_normops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--prompt", default="The lighthouse keeper opened the door, and")
parser.add_argument("--samples", type=int, default=8)
parser.add_argument("--tokens", type=int, default=40, help="new ones in each sample")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model)
print(torch_normops.patch(model, sampling=True))

torch.manual_seed(0)
samples = model.generate(
    **tokenizer(options.prompt, return_tensors="pt"),
    do_sample=True,
    top_k=50,
    top_p=0.9,
    max_new_tokens=options.tokens,
    num_return_sequences=options.samples,
    pad_token_id=tokenizer.eos_token_id,
)
for text in tokenizer.batch_decode(samples, skip_special_tokens=True):
    print(repr(text))
