"""Compares runs by their loss curves. It loads without torch."""
