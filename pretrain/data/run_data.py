"""The data of one phase of a run: opened, checked against the config, and ready to batch."""

import copy
import functools
import math
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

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


class RunData:
    def __init__(
        self, config: RunConfig, config_arguments: str | None = None, opened: dict[str, Corpus] | None = None
    ) -> None:
        """`opened` has the corpora of other phases by their paths, and gets this one's."""
        self.config = config
        self.corpora = _open_all(config, config_arguments, {} if opened is None else opened)
        self._weights = [share.weight for share in config.data.shares]
        self._held_out = {"val": [corpus.validation for corpus in self.corpora]}
        if config.validation.test_split:
            halves = [corpus.validation.halves() for corpus in self.corpora]
            self._held_out = {"val": [half for half, _ in halves], "test": [half for _, half in halves]}
        self._check_tokenizers()
        self._check_sizes()
        self.train = self._loader([corpus.train for corpus in self.corpora], config.seed)
        # One seed for every run, so that all are validated on the same sequences.
        # The keys are the prefixes of their metrics.
        self.held_out = {split: self._loader(streams, 0) for split, streams in self._held_out.items()}
        self.validation = self.held_out["val"]

    def train_after(self, history: DataHistory) -> Loader:
        """`train`, with each corpus going on where the history leaves it."""
        loader = copy.copy(self.train)
        loader.order = order = copy.copy(loader.order)
        order.epochs = list(order.epochs)
        for number, name in enumerate(corpus_names(self.corpus_fingerprints)):
            if reading := history.readings.get(name):
                tokens = len(self.corpora[number].train)
                order.epochs[number] = continued_epochs(reading, tokens, self.config.data.seq_len)
        return loader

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
        scored = {split: self.held_out_sequences(split) * self.config.data.seq_len for split in self.held_out}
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
        return TokenBytes(folder, self.config.model.vocab_size) if folder else None

    @property
    def validation_sequences(self) -> int:
        return self.held_out_sequences("val")

    def held_out_sequences(self, split: str) -> int:
        """As many as validation.tokens asks for, but never the same one twice."""
        wanted = max(self.config.validation.tokens // self.config.data.seq_len, 1)
        return self.held_out[split].distinct_sequences(wanted)

    def held_out_batches(self, split: str, layout: Layout, data_rank: int) -> Iterator[Batch]:
        count, size = self.held_out_sequences(split), self.config.train.global_batch_size
        for start in range(0, count, size):
            yield self.held_out[split].batch(start, min(size, count - start), layout, data_rank)

    def scan_ids(self, corpus: Corpus) -> None:
        """Checks every ID up front, unless a large corpus has a manifest. Each batch is checked in any case."""
        if corpus.tokenizer is None or len(corpus.train) <= ALWAYS_SCANNED_TOKENS:
            for stream in (corpus.train, corpus.validation):
                for start in range(0, len(stream), SCAN_CHUNK_TOKENS):
                    for span in stream.cut(start, min(start + SCAN_CHUNK_TOKENS, len(stream))):
                        span.shard.read_ahead(span.start, span.stop)
                        check_ids(span, self.config.model.vocab_size)

    def _loader(self, streams: list[TokenStream], seed: int) -> Loader:
        data, vocab_size = self.config.data, self.config.model.vocab_size
        return Loader(
            streams,
            self._weights,
            seq_len=data.seq_len,
            vocab_size=vocab_size,
            seed=seed,
            mask_documents=data.mask_documents,
        )

    def _check_tokenizers(self) -> None:
        vocab_size = self.config.model.vocab_size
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
        config = self.config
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


def _open_all(config: RunConfig, config_arguments: str | None, opened: dict[str, Corpus]) -> list[Corpus]:
    corpora, missing = [], {}
    for path in (user_path(share.path) for share in config.data.shares):
        try:
            opened[str(path)] = opened.get(str(path)) or open_corpus(path, config.data.validation_fraction)
            corpora.append(opened[str(path)])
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
