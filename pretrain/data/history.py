"""What was read of each corpus before a branch or a phase, so that it goes on with the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pretrain.common.json_files import Stored
from pretrain.config.schema import RunConfig
from pretrain.data.order import Epochs, Order, shuffle_key


class Stretch(Stored):
    seq_len: int
    draws: int


class Reading(Stored):
    shuffle_key: str
    # Oldest first. Neighbours differ in their length.
    stretches: list[Stretch] = []

    def extended(self, seq_len: int, draws: int) -> "Reading":
        stretches = list(self.stretches)
        if stretches and stretches[-1].seq_len == seq_len:
            draws += stretches.pop().draws
        return Reading(shuffle_key=self.shuffle_key, stretches=[*stretches, Stretch(seq_len=seq_len, draws=draws)])


class DataHistory(Stored):
    # The tokens that the run had read or passed over when it took up its present blend and sequence length.
    since_tokens: int = 0
    # What had been read by then, by the names that `corpus_names` gives.
    readings: dict[str, Reading] = {}

    def position(self, tokens: int, seq_len: int) -> int:
        return (tokens - self.since_tokens) // seq_len

    def until(self, tokens: int, config: RunConfig, fingerprints: Sequence[str]) -> "DataHistory":
        """For a change of the blend or the length, from this config and these corpora."""
        weights, seq_len = [share.weight for share in config.data.shares], config.data.seq_len
        taken = Order([1] * len(weights), weights, config.seed).taken(self.position(tokens, seq_len)).tolist()
        readings = dict(self.readings)
        for corpus, name in enumerate(corpus_names(fingerprints)):
            if taken[corpus]:
                earlier = readings.get(name) or Reading(shuffle_key=shuffle_key(config.seed, corpus))
                readings[name] = earlier.extended(seq_len, taken[corpus])
        return DataHistory(since_tokens=tokens, readings=readings)


def corpus_names(fingerprints: Sequence[str]) -> list[str]:
    """A corpus is known by its contents, wherever it lies. A blend may list one twice."""
    seen, names = Counter[str](), []
    for fingerprint in fingerprints:
        names.append(f"{fingerprint}/{seen[fingerprint]}")
        seen[fingerprint] += 1
    return names


def continued_epochs(reading: Reading, corpus_tokens: int, seq_len: int) -> Epochs:
    """With a new length, the epoch ends with the sequences that overlap nothing which it has read so far."""
    *earlier, current = reading.extended(seq_len, 0).stretches
    epoch, read = 0, list[tuple[int, np.ndarray]]()

    def epochs_at(length: int) -> Epochs:
        size = (corpus_tokens - 1) // length
        return Epochs(size, reading.shuffle_key, epoch, _unread(size, length, read) if read else None)

    for stretch in earlier:
        epochs = epochs_at(stretch.seq_len)
        reached, place = (int(column[0]) for column in epochs.epoch_and_place(np.array([stretch.draws])))
        if reached > epoch:
            epoch, read = reached, []
        if place:
            read.append((stretch.seq_len, epochs.at(np.arange(stretch.draws - place, stretch.draws))))
    return replace(epochs_at(seq_len), skipped=current.draws)


def _unread(size: int, seq_len: int, read: Sequence[tuple[int, np.ndarray]]) -> np.ndarray:
    # Where each run of sequences that touch something read begins and ends.
    edges = np.zeros(size + 1, np.int64)
    for length, sequences in read:
        first, last = sequences * length // seq_len, ((sequences + 1) * length - 1) // seq_len
        edges += np.bincount(first.clip(max=size), minlength=size + 1)
        edges -= np.bincount((last + 1).clip(max=size), minlength=size + 1)
    return np.flatnonzero(edges.cumsum()[:size] == 0)
