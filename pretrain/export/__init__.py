"""Writes and reads Hugging Face model directories."""
