"""Slurm jobs, and the runs that they train."""
