"""The typed schema of a run, and loading it."""
