"""Runs an export: the transformers model, host tables and the recall cache."""
