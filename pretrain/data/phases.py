"""The data of all phases of a run, and which part of it each step takes."""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pretrain.common.errors import UserError
from pretrain.common.provenance import DATA_CHECKSUM, Origin, digest
from pretrain.config.schema import RunConfig
from pretrain.data.batches import Loader
from pretrain.data.corpus import Corpus
from pretrain.data.history import DataHistory
from pretrain.data.place import DataPlace, merged, next_batch
from pretrain.data.run_data import RunData

DATA_KEYS = ("data fingerprint", DATA_CHECKSUM)


class StepData(NamedTuple):
    step: int
    # The run's, once the step is done.
    tokens: int
    place: DataPlace
    # Of the step's phase.
    data: RunData
    loader: Loader
    # Of its first sequence in the loader.
    position: int

    @property
    def batch(self) -> int:
        """As data.skip_batches counts."""
        return self.step + self.place.skipped_batches


class PhasedData:
    def __init__(self, config: RunConfig, config_arguments: str | None = None) -> None:
        """`config_arguments` is how the user named the config, for the `prepare` command in messages."""
        self._config, self.phases = config, dict[int, RunData]()
        opened: dict[str, Corpus] = {}
        for number, phase in config.by_phase.items():
            try:
                self.phases[number] = data = RunData(phase, config_arguments, opened)
                if data.tokenizer_fingerprint not in (None, self.first.tokenizer_fingerprint):
                    raise UserError(f"{data.tokenizer_folder} is not the tokenizer of the data before it.")
            except UserError as error:
                raise error if number == 1 else type(error)(f"In phase {number} (data.phases): {error}") from None
        self.corpora = list(opened.values())

    @property
    def first(self) -> RunData:
        """Its tokenizer is that of all phases."""
        return next((data for data in self.phases.values() if data.tokenizer_fingerprint), self.phases[1])

    @property
    def origin(self) -> dict[str, Any]:
        origin = self.phases[1].origin | {"tokenizer": self.first.tokenizer_fingerprint}
        for number, data in list(self.phases.items())[1:]:
            origin |= {f"{key} of phase {number}": value for key, value in data.origin.items() if key in DATA_KEYS}
        return origin

    def skipping_as(self, config: RunConfig) -> "PhasedData":
        """For a config that differs only in data.skip_batches."""
        data = copy.copy(self)
        data._config = config
        return data

    def verify(self) -> None:
        for corpus in self.corpora:
            corpus.verify_samples()

    def scan_ids(self) -> None:
        for corpus in self.corpora:
            self.first.scan_ids(corpus)

    def steps(self, done: int, tokens: int, place: DataPlace) -> Iterator[StepData]:
        """Those after `done`, without end. It reads no text."""
        pace, skipped, loader = self._config.pace, merged(self._config.data.skip_batches), None
        for step in itertools.count(done + 1):
            data = self.phases[phase := pace.phase_after(tokens)]
            if phase != place.phase:
                history = history_for(data, self.phases[place.phase], tokens, place)
                place, loader = place.model_copy(update={"phase": phase, "history": history}), None
            batch, size = step + place.skipped_batches, data.config.tokens_per_step
            if passed := next_batch(batch - 1, skipped) - batch:
                counts = {
                    "skipped_batches": place.skipped_batches + passed,
                    "skipped_tokens": place.skipped_tokens + passed * size,
                }
                place = place.model_copy(update=counts)
            loader = loader or data.train_after(place.history)
            position = place.history.position(tokens + place.skipped_tokens, data.config.data.seq_len)
            tokens += size
            yield StepData(step, tokens, place, data, loader, position)


def history_for(data: RunData, before: RunData, tokens: int, place: DataPlace) -> DataHistory:
    if (data.fingerprint, data.config.data.seq_len) == (before.fingerprint, before.config.data.seq_len):
        return place.history
    return place.history.until(tokens + place.skipped_tokens, before.config, before.corpus_fingerprints)


def validation_text(data: PhasedData, phase: int) -> str:
    """Another length gives another loss on the same tokens, and so must not continue the curve."""
    text, length = data.phases[phase].validation_text, data.phases[phase].config.data.seq_len
    return text if length == data.phases[1].config.data.seq_len else digest([text, length])[: len(text)]


def up_to_phase(origin: Origin, last: int) -> dict[str, Any]:
    """Without what it says about later phases."""
    phases = {key: re.search(r"^data .* of phase (\d+)$", key) for key in origin}
    return {key: origin[key] for key, phase in phases.items() if not (phase and int(phase[1]) > last)}


def origin_in_phase(origin: Origin, phase: int) -> dict[str, Any]:
    """As that of a run which has no other phase."""
    if phase == 1:
        return up_to_phase(origin, 1)
    own = {key: origin[name] for key in DATA_KEYS if (name := f"{key} of phase {phase}") in origin}
    return {key: value for key, value in up_to_phase(origin, 1).items() if key not in DATA_KEYS} | own
