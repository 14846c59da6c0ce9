"""Documents to token shards: one reader, many encoding threads, one writer."""

import hashlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.config.schema import DataConfig
from pretrain.data import sentencepiece_models, tokenizer
from pretrain.data.corpus import DATA_FORMAT_VERSION, MANIFEST, SPLITS, UNFINISHED, open_corpus, read_manifest
from pretrain.data.indexed import ShardWriter, id_dtype
from pretrain.data.prefetch import prefetch
from pretrain.data.prepare import sources
from pretrain.data.prepare.units import SHARD_BYTES, Chunk, Unit, chunks_of, plan_units, sample_texts
from pretrain.data.prepare.workspace import Receipt, Workspace, require_same_settings, stamps
from pretrain.errors import UserError
from pretrain.progress import Progress

log = logging.getLogger(__name__)

TOKENIZER_SAMPLE_BYTES = 64 * 2**20

# For each split, a chunk's tokens end to end and its documents' lengths.
Encoded = dict[str, tuple[np.ndarray, np.ndarray]]


def prepare(
    data: DataConfig, *, workers: int | None = None, part: tuple[int, int] | None = None, shard_bytes: int = SHARD_BYTES
) -> dict[str, Any] | None:
    """Returns the manifest, or None after a `part` (I of N, from 1): running again without one merges them."""
    if not (data.path and data.source and (data.tokenizer or data.train_tokenizer)):
        raise UserError(
            "Preparing data needs data.path, data.source, and either data.tokenizer or data.train_tokenizer."
        )
    folder = Path(data.path).expanduser()
    given = tokenizer.tokenizer_files(data.tokenizer) if data.tokenizer else None
    found = sources.resolve(data)
    settings = {
        "files": [file.path.name for file in found.files],
        "commits": found.commits,
        "tokenizer": tokenizer.fingerprint(given) if given else f"trained, {data.train_tokenizer} pieces",
        "shard_bytes": shard_bytes,
        **data.model_dump(include={"text_field", "split_text", "validation_fraction"}),
    }
    units = plan_units(found.files, shard_bytes)
    if (folder / MANIFEST).exists():
        return _reuse(folder, settings, units, data)

    workspace = Workspace(folder, settings)
    files = workspace.tokenizer_files() or given or _train_tokenizer(units, data)
    encoder = tokenizer.Encoder(workspace.begin(files))
    own = units[part[0] - 1 :: part[1]] if part else units
    job = _Job(workspace, data, encoder, shard_bytes, workers or len(os.sched_getaffinity(0)))
    try:
        with Progress("tokenizing", sum(unit.size for unit in own), "B") as progress:
            shards = [shard for unit in own for shard in job.shards_of(unit, progress)]
        if not part and not any(shard[split]["documents"] for shard in shards for split in SPLITS):
            raise UserError(f"The sources have no text: every {data.text_field!r} is empty or null.")
    except UserError:
        if not part:
            workspace.remove_if_no_shards()
        raise
    if part:
        return None
    manifest = _manifest(settings, encoder, shards)
    workspace.publish(manifest)
    return manifest


class _Job:
    def __init__(
        self, workspace: Workspace, data: DataConfig, encoder: tokenizer.Encoder, shard_bytes: int, workers: int
    ) -> None:
        self._workspace, self._encoder, self._workers = workspace, encoder, workers
        self._dtype = id_dtype(encoder.vocab_size)
        self._chunks: Callable[[Unit], Iterator[Chunk]] = lambda unit: chunks_of(unit, data, shard_bytes)
        # Each worker is one thread; the library's own pool would multiply them.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def shards_of(self, unit: Unit, progress: Progress) -> list[Receipt]:
        start = progress.done
        if (shards := self._workspace.finished_shards(unit)) is None:
            unit_stamps = stamps(unit)
            shards = self._reusable(unit)
            kept = len(shards)
            chunks = (chunk for chunk in self._chunks(unit) if chunk.shard >= kept)
            with closing(prefetch(self._encode, chunks, workers=self._workers, depth=2 * self._workers)) as results:
                for first in results:
                    shards.append(self._write(unit, itertools.chain([first], results), progress, start))
            if any(shard[split]["documents"] for shard in shards for split in SPLITS):
                self._workspace.finish_unit(unit, unit_stamps, shards)
        progress.reach(start + unit.size)
        return shards

    def _reusable(self, unit: Unit) -> list[Receipt]:
        """The finished shards whose text still matches the source, which may have been edited since."""
        shards: list[Receipt] = []
        hashes = (chunk.text_hash for chunk in self._chunks(unit) if chunk.text_hash)
        while (receipt := self._workspace.receipt(unit.shard_name(len(shards)))) and receipt["text"] == next(
            hashes, ""
        ):
            shards.append(receipt)
        return shards

    def _encode(self, chunk: Chunk) -> tuple[Chunk, Encoded]:
        documents = self._encoder.documents(chunk.texts)
        encoded = {}
        for split in SPLITS:
            chosen = [ids for ids, held in zip(documents, chunk.held_out, strict=True) if held == (split != "train")]
            tokens = np.concatenate([np.zeros(0, np.int32), *chosen]).astype(self._dtype)
            encoded[split] = tokens, np.array([len(ids) for ids in chosen], np.int32)
        return chunk, encoded

    def _write(self, unit: Unit, results: Iterator[tuple[Chunk, Encoded]], progress: Progress, start: int) -> Receipt:
        """Takes results up to the end of one shard."""
        workspace, empty = self._workspace, 0
        writers: dict[str, ShardWriter] = {}
        with ExitStack() as cleanup:
            for chunk, encoded in results:
                name = unit.shard_name(chunk.shard)
                for split in SPLITS:
                    if split not in writers:
                        writers[split] = ShardWriter(workspace.folder / split / name, workspace.staging, self._dtype)
                        cleanup.callback(writers[split].discard)
                    writers[split].add(*encoded[split])
                empty += chunk.empty
                progress.reach(start + chunk.progress)
                if chunk.text_hash:
                    break
            workspace.drop_receipt(name)
            receipt: Receipt = {split: writer.publish() for split, writer in writers.items()}
        receipt |= {"text": chunk.text_hash, "empty": empty}
        if any(receipt[split]["documents"] for split in SPLITS):
            workspace.add_receipt(name, receipt)
        return receipt


def _train_tokenizer(units: Sequence[Unit], data: DataConfig) -> tokenizer.TokenizerFiles:
    assert data.train_tokenizer
    log.info("Training a tokenizer with a vocabulary size of %s.", f"{data.train_tokenizer:,}")
    model = sentencepiece_models.train(sample_texts(units, data, TOKENIZER_SAMPLE_BYTES), data.train_tokenizer)
    return tokenizer.from_sentencepiece(model, "The trained tokenizer")


def _reuse(folder: Path, settings: dict[str, Any], units: Sequence[Unit], data: DataConfig) -> dict[str, Any]:
    manifest = read_manifest(folder)
    require_same_settings(folder, manifest["settings"], settings)
    open_corpus(folder)
    log.info("%s is already prepared. Checking that the sources still hold the same text.", folder)
    chunks = (chunk for unit in units for chunk in chunks_of(unit, data, settings["shard_bytes"]))
    if _digest([chunk.text_hash for chunk in chunks if chunk.text_hash]) != manifest["text_sha256"]:
        raise UserError(
            f"{folder} was prepared from different text than these files hold. Choose another directory, or delete "
            "this "
            "one."
        )
    shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
    return manifest


def _manifest(settings: dict[str, Any], encoder: tokenizer.Encoder, shards: list[Receipt]) -> dict[str, Any]:
    splits: dict[str, Any] = {}
    for split in SPLITS:
        entries = [shard[split] for shard in shards if shard[split]["documents"]]
        splits[split] = {key: sum(entry[key] for entry in entries) for key in ("documents", "tokens")}
        splits[split]["shards"] = entries
    return {
        "format_version": DATA_FORMAT_VERSION,
        "fingerprint": _digest([[entry["sha256"] for entry in splits[split]["shards"]] for split in SPLITS]),
        "text_sha256": _digest([shard["text"] for shard in shards]),
        "settings": settings,
        "tokenizer": encoder.description,
        "skipped_empty": sum(shard["empty"] for shard in shards),
        **splits,
    }


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
