"""Hugging Face model directories: writing them, reading them, and running them in transformers."""
