"""Benchmarks. What they compare is timed in interleaved rounds within one run, and reported as ratios."""
