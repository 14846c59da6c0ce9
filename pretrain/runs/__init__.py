"""A run directory: lock, status, metrics, schedule, and what may change on resume. It loads without torch."""
