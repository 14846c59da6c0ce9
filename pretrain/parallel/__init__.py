"""Megatron layers and process groups."""
