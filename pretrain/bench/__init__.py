"""Benchmarks: ratios of things timed in turns within one run."""
