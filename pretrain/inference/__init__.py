"""The transformers model, export and import, host tables and the recall cache."""
