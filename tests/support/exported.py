"""How tests run an export as a stranger would."""

import torch

IDS = torch.tensor([[1, 50, 60, 50, 399, 7, 8, 9, 400]])
# A program that has torch and transformers, and cannot import this package.
WITHOUT_US = """
import sys
for name in ("pretrain", "deepspeed", "megatron", "pydantic", "sentencepiece", "accelerate", "scipy"):
    sys.modules[name] = None
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
folder = sys.argv[1]
AutoModel.from_pretrained(folder, trust_remote_code=True)
for options in ({}, {"tables": "mapped", "recall": True}):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)
    prompt = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("The state", return_tensors="pt")
    print(model.generate(**prompt, max_new_tokens=5)[0].tolist())
    folder += "-again"
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True).save_pretrained(folder)
"""
