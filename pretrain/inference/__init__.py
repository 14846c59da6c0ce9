"""The transformers model, export and generation."""
