"""Arithmetic over configs and result files."""
