"""Calculates a run's memory, traffic and time. It loads without torch."""
