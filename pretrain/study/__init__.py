"""Sets of runs: the sweep, its report, and the demo."""
