"""Writes and reads Hugging Face model folders."""
