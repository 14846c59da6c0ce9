"""Reads a model directory."""
