"""Documents to token shards: one reader, many encoding threads, one writer."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.common.errors import UserError
from pretrain.common.files import user_path, writing
from pretrain.common.progress import Progress
from pretrain.common.provenance import differences, digest
from pretrain.config.schema import DataConfig
from pretrain.data import tokenizer
from pretrain.data.corpus import open_listed_shard
from pretrain.data.indexed import ShardWriter, id_dtype
from pretrain.data.manifest import (
    DATA_FORMAT_VERSION,
    MANIFEST,
    SPLITS,
    TEXT_FORMAT_VERSION,
    fingerprint_of,
    read_manifest,
)
from pretrain.data.prepare import sources
from pretrain.data.prepare.chat import chat_template
from pretrain.data.prepare.documents import as_its_records_are
from pretrain.data.prepare.encoding import Encoded, encode_chunks, encoder_for, train_tokenizer
from pretrain.data.prepare.repair import repair
from pretrain.data.prepare.units import SHARD_BYTES, Chunk, Unit, chunks_of, plan_units
from pretrain.data.prepare.workspace import Receipt, Workspace, require_same_settings, stamps
from pretrain.data.token_bytes import TokenBytes
from pretrain.data.tokenizer import TokenizerFiles


def prepare(
    data: DataConfig, *, workers: int | None = None, part: tuple[int, int] | None = None, shard_bytes: int = SHARD_BYTES
) -> dict[str, Any] | None:
    """Returns the manifest, or None after a `part` (I of N, from 1): running again without one merges them."""
    if not (data.path and data.source and (data.tokenizer or data.train_tokenizer)):
        raise UserError(
            "Preparing data needs data.path, data.source, and either data.tokenizer or data.train_tokenizer."
        )
    folder = user_path(data.path)
    given = tokenizer.tokenizer_files(data.tokenizer) if data.tokenizer else None
    found = sources.resolve(data)
    units = plan_units(found.files, shard_bytes)
    data = as_its_records_are(data, [segment for unit in units for segment in unit.segments])
    settings = {
        "files": [file.path.name for file in found.files],
        "commits": found.commits,
        "tokenizer": tokenizer.fingerprint(given) if given else f"trained, {data.train_tokenizer} pieces",
        "shard_bytes": shard_bytes,
        **data.model_dump(include={"text_field", "split_text", "validation_fraction"}),
        **({"chat_template": chat_template(data)} if data.chat_template else {}),
    }
    # Each worker is one thread; the library's own pool would multiply them.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    workers = workers or len(os.sched_getaffinity(0))
    with writing(folder):
        if not (folder / MANIFEST).exists():
            return _make(folder, settings, units, data, given, workers, part)
        require_same_settings(folder, read_manifest(folder)["settings"], settings)
        if part:  # the merge checks the directory, so that the parts do not all repair the same shard
            return None
        repair(folder, units, data, given, workers)
        return read_manifest(folder)


def _make(
    folder: Path,
    settings: dict[str, Any],
    units: Sequence[Unit],
    data: DataConfig,
    given: TokenizerFiles | None,
    workers: int,
    part: tuple[int, int] | None,
) -> dict[str, Any] | None:
    workspace = Workspace(folder, settings)
    files = given or workspace.tokenizer_files() or train_tokenizer(units, data)
    encoder = encoder_for(workspace.begin(files), settings)
    of_part = units[part[0] - 1 :: part[1]] if part else units
    job = _Job(workspace, data, encoder, settings["shard_bytes"], workers)
    try:
        with Progress("tokenizing", sum(unit.size for unit in of_part), "B") as progress:
            shards = [shard for unit in of_part for shard in job.shards_of(unit, progress)]
        if not part and not any(shard[split]["documents"] for shard in shards for split in SPLITS):
            lacks = ", or has no answer" if data.chat_template else ""
            raise UserError(f"The sources have no text: every {data.text_field!r} is empty or null{lacks}.")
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
        self._dtype = id_dtype(encoder.vocab_size, encoder.has_marks)
        self._token_bytes = TokenBytes(workspace.folder / "tokenizer", encoder.vocab_size)
        self._chunks: Callable[[Unit], Iterator[Chunk]] = lambda unit: chunks_of(unit, data, shard_bytes)

    def shards_of(self, unit: Unit, progress: Progress) -> list[Receipt]:
        start = progress.done
        shards = self._workspace.finished_shards(unit)
        if shards is None or not all(map(self._is_intact, shards)):
            unit_stamps = stamps(unit)
            shards = self._reusable(unit)
            kept = len(shards)
            chunks = (chunk for chunk in self._chunks(unit) if chunk.shard >= kept)
            with closing(encode_chunks(chunks, self._encoder, self._workers)) as results:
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
        while receipt := self._workspace.receipt(unit.shard_name(len(shards))):
            if receipt["text"] != next(hashes, "") or not self._is_intact(receipt):
                break
            shards.append(receipt)
        return shards

    def _is_intact(self, receipt: Receipt) -> bool:
        """Whether a finished shard was made with this tokenizer, and is still as it was written."""
        if differences(receipt, {"tokenizer": self._encoder.description["sha256"]}):
            return False
        for split in (split for split in SPLITS if receipt[split]["documents"]):
            prefix = self._workspace.folder / split / receipt[split]["name"]
            try:
                open_listed_shard(prefix, receipt[split], self._encoder.eos_id).verify_whole()
            except UserError:
                return False
        return True

    def _write(self, unit: Unit, results: Iterator[tuple[Chunk, Encoded]], progress: Progress, start: int) -> Receipt:
        """Takes results up to the end of one shard."""
        workspace, empty, real_bytes, counted_bytes = self._workspace, 0, 0, 0
        writers: dict[str, ShardWriter] = {}
        learnt = dict.fromkeys(SPLITS, 0)
        with ExitStack() as cleanup:
            for chunk, encoded in results:
                name = unit.shard_name(chunk.shard)
                for split in SPLITS:
                    if split not in writers:
                        writers[split] = ShardWriter(workspace.folder / split / name, workspace.staging, self._dtype)
                        cleanup.callback(writers[split].discard)
                    writers[split].add(*encoded[split])
                    learnt[split] += int(np.count_nonzero(encoded[split][0] >= 0))
                empty += chunk.empty
                if not self._encoder.has_marks:
                    held_out = np.concatenate([[self._encoder.eos_id], encoded["validation"][0]])
                    real_bytes += sum(map(len, itertools.compress(chunk.texts, chunk.held_out)))
                    counted_bytes += self._token_bytes.count(held_out[:-1], held_out[1:])
                progress.reach(start + chunk.progress)
                if chunk.text_hash:
                    break
            workspace.drop_receipt(name)
            receipt: Receipt = {split: writer.publish() for split, writer in writers.items()}
        for split in SPLITS if self._encoder.has_marks else ():
            receipt[split]["learnt_tokens"] = learnt[split]
        receipt |= {"text": chunk.text_hash, "empty": empty, "tokenizer": self._encoder.description["sha256"]}
        receipt |= {"real_bytes": real_bytes, "counted_bytes": counted_bytes}
        if any(receipt[split]["documents"] for split in SPLITS):
            workspace.add_receipt(name, receipt)
        return receipt


def _manifest(settings: dict[str, Any], encoder: tokenizer.Encoder, shards: list[Receipt]) -> dict[str, Any]:
    splits: dict[str, Any] = {}
    for split in SPLITS:
        entries = [shard[split] for shard in shards if shard[split]["documents"]]
        counts = ("documents", "tokens", *(["learnt_tokens"] if encoder.has_marks else []))
        splits[split] = {key: sum(entry[key] for entry in entries) for key in counts}
        splits[split]["shards"] = entries
    real_bytes, counted_bytes = (sum(shard.get(key, 0) for shard in shards) for key in ("real_bytes", "counted_bytes"))
    return {
        "format_version": DATA_FORMAT_VERSION if encoder.has_marks else TEXT_FORMAT_VERSION,
        "fingerprint": fingerprint_of(splits),
        "text_sha256": digest([shard["text"] for shard in shards]),
        "settings": settings,
        "tokenizer": encoder.description,
        "skipped_empty": sum(shard["empty"] for shard in shards),
        "bytes_ratio": real_bytes / counted_bytes if counted_bytes else None,
        **splits,
    }
