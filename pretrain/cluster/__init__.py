"""Slurm jobs, and checking a node."""
