"""lm-eval and RULER's needle-in-a-haystack tasks."""
