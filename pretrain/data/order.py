"""Which sequence comes at each position of a run: a pure function of the seed, with no state to store."""

import hashlib
from collections.abc import Sequence

import numpy as np

FEISTEL_ROUNDS = 8
BLEND_PERIOD = 10_000


def shuffled(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """Where a permutation of range(size) sends `indices`. A Feistel network needs no table of that size."""
    half = np.uint64((max(size - 1, 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * FEISTEL_ROUNDS), "<u8")
    values = indices.astype(np.uint64)
    pending = np.ones(len(values), bool)
    # The network permutes a power of four. Repeating it on values past `size` leaves a permutation of the rest.
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_scramble(right + round_key) & mask)
        values[pending] = (left << half) | right
        pending = values >= size
    return values.astype(np.int64)


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Order:
    """Interleaves corpora by weight, and reshuffles each one in every epoch."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._sizes, self._seed = sizes, seed
        fractions = np.array(weights) / sum(weights)
        period = BLEND_PERIOD if len(sizes) > 1 else 1
        self._corpus_at = np.zeros(period, np.int64)
        self._taken_before = np.zeros((period + 1, len(sizes)), np.int64)
        for slot in range(period):
            furthest_behind = np.argmax(fractions * (slot + 1) - self._taken_before[slot])
            self._corpus_at[slot] = furthest_behind
            self._taken_before[slot + 1] = self._taken_before[slot]
            self._taken_before[slot + 1, furthest_behind] += 1

    def taken(self, positions: int) -> np.ndarray:
        """How many of the first `positions` sequences each corpus gives."""
        periods, slot = divmod(positions, len(self._corpus_at))
        return periods * self._taken_before[-1] + self._taken_before[slot]

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corpus, and the sequence in it, at each position."""
        periods, slots = np.divmod(positions, len(self._corpus_at))
        corpora = self._corpus_at[slots]
        draws = periods * self._taken_before[-1, corpora] + self._taken_before[slots, corpora]
        passes, sequences = np.divmod(draws, np.array(self._sizes)[corpora])
        for corpus, lap in set(zip(corpora.tolist(), passes.tolist(), strict=True)):
            chosen = (corpora == corpus) & (passes == lap)
            sequences[chosen] = shuffled(sequences[chosen], self._sizes[corpus], f"{self._seed}/{corpus}/{lap}")
        return corpora, sequences
