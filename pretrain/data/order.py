"""Which sequence comes at each position of a run: a pure function of the seed, with no state to store."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Epochs:
    """The sequence that each draw from one corpus gives. Every epoch is shuffled anew."""

    size: int
    key: str
    first_epoch: int = 0
    # If that epoch was begun with another sequence length, the sequences that are left of it.
    unread: np.ndarray | None = None
    # The draws that earlier runs have made.
    skipped: int = 0

    def at(self, draws: np.ndarray) -> np.ndarray:
        epochs, sequences = self.epoch_and_place(draws)
        for epoch in set(epochs.tolist()):
            chosen = epochs == epoch
            if epoch == self.first_epoch and self.unread is not None:
                sequences[chosen] = self.unread[shuffled(sequences[chosen], len(self.unread), f"{self.key}/rest")]
            else:
                sequences[chosen] = shuffled(sequences[chosen], self.size, f"{self.key}/{epoch}")
        return sequences

    def epoch_and_place(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        draws, in_first = draws + self.skipped, self.size if self.unread is None else len(self.unread)
        epochs, places = np.divmod(draws - in_first, self.size)
        is_later = draws >= in_first
        return self.first_epoch + (epochs + 1) * is_later, np.where(is_later, places, draws)


def shuffle_key(seed: int, corpus: int) -> str:
    return f"{seed}/{corpus}"


class Order:
    """Interleaves corpora by weight."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        # A branch or a phase replaces those of the corpora that it goes on with.
        self.epochs = [Epochs(size, shuffle_key(seed, corpus)) for corpus, size in enumerate(sizes)]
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

    def passes(self, positions: int) -> list[float]:
        """How many epochs of each corpus have been read by then."""
        passes = []
        for epochs, draws in zip(self.epochs, self.taken(positions), strict=True):
            epoch, place = (int(column[0]) for column in epochs.epoch_and_place(np.array([draws])))
            lost = epochs.size - len(epochs.unread) if epoch == epochs.first_epoch and epochs.unread is not None else 0
            passes.append(epoch + (lost + place) / epochs.size)
        return passes

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corpus, and the sequence in it, at each position."""
        periods, slots = np.divmod(positions, len(self._corpus_at))
        corpora = self._corpus_at[slots]
        draws = periods * self._taken_before[-1, corpora] + self._taken_before[slots, corpora]
        sequences = np.empty_like(draws)
        for corpus in set(corpora.tolist()):
            sequences[corpora == corpus] = self.epochs[corpus].at(draws[corpora == corpus])
        return corpora, sequences
