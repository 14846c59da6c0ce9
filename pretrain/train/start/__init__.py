"""What comes before a run's first step: checks, and the initial weights."""
