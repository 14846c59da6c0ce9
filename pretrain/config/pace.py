"""Converts between steps and tokens in a run whose phases have steps of different sizes."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple


class Pace(NamedTuple):
    # For each phase, the tokens after which it begins, and those of one step.
    starts: Sequence[int]
    step_sizes: Sequence[int]

    def phase_after(self, tokens: int) -> int:
        """Counted from 1."""
        return bisect.bisect(self.starts, tokens)

    def steps_until(self, target: int, tokens: int = 0) -> int:
        """From `tokens`, rounded up. It is negative for a target that lies behind."""
        steps = 0
        while True:
            phase = self.phase_after(tokens)
            size, end = self.step_sizes[phase - 1], min([target, *self.starts[phase : phase + 1]])
            count = -((tokens - end) // size)
            steps, tokens = steps + count, tokens + count * size
            if tokens >= target:
                return steps

    def tokens_after(self, steps: int, tokens: int = 0) -> int:
        """From `tokens`."""
        while True:
            phase = self.phase_after(tokens)
            size = self.step_sizes[phase - 1]
            count = min([steps, *(-((tokens - start) // size) for start in self.starts[phase : phase + 1])])
            steps, tokens = steps - count, tokens + count * size
            if not steps:
                return tokens
