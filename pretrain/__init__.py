"""Pretraining for Memory Attention language models."""

__version__ = "0.1.0"
