"""Trains a LoRA adapter with `Trainer`: `python examples/finetune_lora.py [MODEL]`."""

import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import torch_accy

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
tokens = AutoTokenizer.from_pretrained(name)("the dog ran far away again").input_ids
rows = [{"input_ids": tokens, "labels": tokens}] * 2

model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
torch_accy.compile(model)  # in place of `TrainingArguments(torch_compile=True)`

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=4, learning_rate=3e-3, disable_tqdm=True)
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

print(f"before: loss {before:.3f}\nafter: loss {after:.3f}")
