"""Pretraining for Memory Attention language models. Importing it lets transformers load exports as it does its own."""

from pretrain.hf.registration import register_with_transformers

__version__ = "0.1.0"

register_with_transformers()
