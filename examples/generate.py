"""Generates text with a compiled model: `python examples/generate.py [MODEL]`."""

import sys

import torch
from transformers import pipeline

import torch_accy

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
write = pipeline("text-generation", model=name, dtype=torch.float32)
prompt = "the cat sat on the"
settings = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static"}

eager = write(prompt, **settings)
torch_accy.compile(write)
compiled = write(prompt, **settings)

print("eager:   ", eager[0]["generated_text"])
print("compiled:", compiled[0]["generated_text"])
