"""The data of one run: opened, checked against the config, and ready to batch."""

import functools
import math
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.common.provenance import DATA_CHECKSUM, HASHING_THREADS, digest, indented
from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.data.batches import Batch, Loader, check_ids, sequences_in
from pretrain.data.corpus import Corpus, MissingData, TokenStream, open_corpus
from pretrain.data.history import DataHistory, continued_epochs, corpus_names
from pretrain.data.indexed import Shard
from pretrain.data.token_bytes import TokenBytes

ALWAYS_SCANNED_TOKENS = 2**28
SCAN_CHUNK_TOKENS = 2**24
# For each corpus. Every shard gets at least two.
SAMPLED_BLOCKS = 1024


class RunData:
    def __init__(self, config: RunConfig, config_arguments: str | None = None) -> None:
        """`config_arguments` is how the user named the config, for the `prepare` command in messages."""
        self._config = config
        self.corpora = _open_all(config, config_arguments)
        self._weights = [share.weight for share in config.data.shares]
        self._held_out = {"val": [corpus.validation for corpus in self.corpora]}
        if config.validation.test_split:
            halves = [corpus.validation.halves() for corpus in self.corpora]
            self._held_out = {"val": [half for half, _ in halves], "test": [half for _, half in halves]}
        self._check_tokenizers()
        self._check_sizes()
        self.train = self._loader([corpus.train for corpus in self.corpora], config.seed)
        self._history = DataHistory()
        # One seed for every run, so that all are validated on the same sequences.
        # The keys are the prefixes of their metrics.
        self.held_out = {split: self._loader(streams, 0) for split, streams in self._held_out.items()}
        self.validation = self.held_out["val"]

    def continue_after(self, history: DataHistory) -> None:
        self._history = history
        for number, name in enumerate(corpus_names(self.corpus_fingerprints)):
            if reading := history.readings.get(name):
                tokens = len(self.corpora[number].train)
                self.train.order.epochs[number] = continued_epochs(reading, tokens, self._config.data.seq_len)

    def position(self, tokens: int) -> int:
        """In `train`, of the sequence that comes after this many tokens of the run."""
        return self._history.position(tokens, self._config.data.seq_len)

    @property
    def corpus_fingerprints(self) -> list[str]:
        return [corpus.fingerprint for corpus in self.corpora]

    @property
    def fingerprint(self) -> str:
        if len(self.corpora) == 1:
            return self.corpora[0].fingerprint
        return digest([self.corpus_fingerprints, self._fractions])

    @property
    def origin(self) -> dict[str, Any]:
        origin = {"data fingerprint": self.fingerprint, "tokenizer": self.tokenizer_fingerprint}
        if foreign := [shard for corpus in self.corpora if not corpus.tokenizer for shard in corpus.shards]:
            with ThreadPoolExecutor(HASHING_THREADS) as pool:
                origin[DATA_CHECKSUM] = digest(list(pool.map(Shard.checksum, foreign)))
        return origin

    @functools.cached_property
    def validation_text(self) -> str:
        """A digest of exactly the tokens that validation scores."""
        corpora = [corpus.validation_fingerprint for corpus in self.corpora]
        scored = {split: self.held_out_sequences(split) * self._config.data.seq_len for split in self.held_out}
        return digest([corpora, self._fractions, scored])[:16]

    @property
    def _fractions(self) -> list[float]:
        return [round(weight / sum(self._weights), 9) for weight in self._weights]

    @property
    def tokenizer_folder(self) -> Path | None:
        return next((corpus.path / "tokenizer" for corpus in self.corpora if corpus.tokenizer), None)

    @property
    def tokenizer_fingerprint(self) -> str | None:
        return next((corpus.tokenizer["sha256"] for corpus in self.corpora if corpus.tokenizer), None)

    def text_bytes(self, batch: Batch) -> float:
        """Of the targets of a held-out batch. It is NaN where they cannot be known."""
        if self._token_bytes is None:
            return math.nan
        total = 0.0
        for number, corpus in enumerate(self.corpora):
            ratio = corpus.bytes_ratio or (1.0 if self._token_bytes.is_exact else math.nan)
            of_source = batch.sources == number
            total += ratio * self._token_bytes.count(batch.input_ids[of_source], batch.targets[of_source])
        return total

    @functools.cached_property
    def _token_bytes(self) -> TokenBytes | None:
        """None for Megatron files from elsewhere, whose tokenizer is unknown."""
        folder = self.tokenizer_folder
        return TokenBytes(folder, self._config.model.vocab_size) if folder else None

    @property
    def validation_sequences(self) -> int:
        return self.held_out_sequences("val")

    def held_out_sequences(self, split: str) -> int:
        """As many as validation.tokens asks for, but never the same one twice."""
        wanted = max(self._config.validation.tokens // self._config.data.seq_len, 1)
        return self.held_out[split].distinct_sequences(wanted)

    def held_out_batches(self, split: str, layout: Layout, data_rank: int) -> Iterator[Batch]:
        count, size = self.held_out_sequences(split), self._config.train.global_batch_size
        for start in range(0, count, size):
            yield self.held_out[split].batch(start, min(size, count - start), layout, data_rank)

    def passes(self, tokens: int | None = None) -> list[float]:
        """How many epochs of each corpus the run has gone through after `tokens`, by default its config's."""
        order, passes = self.train.order, []
        taken = order.taken(self.position(tokens or self._config.total_steps * self._config.tokens_per_step))
        for epochs, draws in zip(order.epochs, taken, strict=True):
            epoch, place = (int(column[0]) for column in epochs.epoch_and_place(np.array([draws])))
            lost = epochs.size - len(epochs.unread) if epoch == epochs.first_epoch and epochs.unread is not None else 0
            passes.append(epoch + (lost + place) / epochs.size)
        return passes

    def verify(self) -> None:
        """Finds most damage before the first step. The rest is found when a batch reads it."""
        for shards in (corpus.shards for corpus in self.corpora):
            with ThreadPoolExecutor(HASHING_THREADS) as pool:  # each sample may wait for the disk
                list(pool.map(Shard.verify_samples, shards, [max(SAMPLED_BLOCKS // len(shards), 2)] * len(shards)))

    def scan_ids(self) -> None:
        """Checks every ID up front, unless a large corpus has a manifest. Each batch is checked in any case."""
        for corpus in self.corpora:
            if corpus.tokenizer is None or len(corpus.train) <= ALWAYS_SCANNED_TOKENS:
                for stream in (corpus.train, corpus.validation):
                    for start in range(0, len(stream), SCAN_CHUNK_TOKENS):
                        for span in stream.cut(start, min(start + SCAN_CHUNK_TOKENS, len(stream))):
                            span.shard.read_ahead(span.start, span.stop)
                            check_ids(span, self._config.model.vocab_size)

    def _loader(self, streams: list[TokenStream], seed: int) -> Loader:
        data, vocab_size = self._config.data, self._config.model.vocab_size
        return Loader(
            streams,
            self._weights,
            seq_len=data.seq_len,
            vocab_size=vocab_size,
            seed=seed,
            mask_documents=data.mask_documents,
        )

    def _check_tokenizers(self) -> None:
        vocab_size = self._config.model.vocab_size
        for corpus in self.corpora:
            if corpus.tokenizer is None:
                continue
            if (pieces := corpus.tokenizer["vocab_size"]) > vocab_size:
                raise UserError(
                    f"The tokenizer of {corpus.path} has a vocabulary of {pieces:,}, but model.vocab_size is "
                    f"{vocab_size:,}. "
                    f"Add --set model.vocab_size={pieces}, or prepare the data with a smaller tokenizer."
                )
            if corpus.tokenizer["sha256"] != self.tokenizer_fingerprint:
                raise UserError(
                    f"{corpus.path} has a different tokenizer from the rest of data.blend. Prepare it again in a new "
                    f"directory, with --tokenizer {shlex.quote(str(self.tokenizer_folder))}."
                )

    def _check_sizes(self) -> None:
        config = self._config
        for corpus, weight in zip(self.corpora, self._weights, strict=True):
            needed = max(round(config.train.global_batch_size * weight / sum(self._weights)), 1)
            if sequences_in(corpus.train, config.data.seq_len) < needed:
                raise UserError(
                    f"{corpus.path} has {len(corpus.train):,} training tokens, too few for one batch ({needed} "
                    f"sequences of {config.data.seq_len}). Add text, or lower train.global_batch_size or data.seq_len."
                )
            if config.validation.every_steps and not sequences_in(corpus.validation, config.data.seq_len):
                raise UserError(
                    f"{corpus.path} has {len(corpus.validation):,} validation tokens, too few for one sequence of "
                    f"{config.data.seq_len}. Only whole documents are held out. Prepare more documents, raise the "
                    "validation fraction, or turn validation off with --set validation.every_steps=0"
                )
        for streams in self._held_out.values() if config.validation.every_steps else ():
            for corpus, stream in zip(self.corpora, streams, strict=True):
                if not sequences_in(stream, config.data.seq_len):
                    raise UserError(
                        f"{corpus.path} holds out too few documents to split them into validation and test text, "
                        "as validation.test_split and a sweep's grid do. Prepare it with a higher validation fraction."
                    )


def _open_all(config: RunConfig, config_arguments: str | None) -> list[Corpus]:
    corpora, missing = [], {}
    for path in (user_path(share.path) for share in config.data.shares):
        try:
            corpora.append(open_corpus(path, config.data.validation_fraction))
        except MissingData as error:
            missing[path] = str(error)
    if not missing:
        return corpora
    commands = [f"pretrain prepare {config_arguments}"]
    if not (config.data.source and config.data.path and config_arguments):
        # All the parts of a blend need the same tokenizer.
        tokenizer = next((str(corpus.path) for corpus in corpora if corpus.tokenizer), config.data.tokenizer)
        commands = []
        for path in missing:
            how = ["--tokenizer", tokenizer] if tokenizer else ["--train-tokenizer", str(config.model.vocab_size)]
            commands.append(f"pretrain prepare SOURCE... {shlex.join(['--out', str(path), *how])}")
            tokenizer = tokenizer or str(path)
    raise MissingData(f"{' '.join(missing.values())} Prepare it with:{indented(commands)}")
