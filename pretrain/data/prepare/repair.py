"""What `prepare` does in a directory that it has already finished."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pretrain.common.errors import UserError
from pretrain.common.ownership import set_aside
from pretrain.common.provenance import digest, require_same
from pretrain.config.schema import DataConfig
from pretrain.data import tokenizer
from pretrain.data.block_sums import sums_path
from pretrain.data.corpus import damage
from pretrain.data.indexed import ShardWriter, id_dtype, write_sums
from pretrain.data.manifest import SPLITS, UNFINISHED, read_manifest
from pretrain.data.prepare.encoding import Encoded, encode_chunks, encoder_for, train_tokenizer
from pretrain.data.prepare.units import SHARD_BYTES, Chunk, Unit, chunks_of
from pretrain.data.prepare.workspace import ELSEWHERE, remove_working_files
from pretrain.data.tokenizer import TokenizerFiles

log = logging.getLogger(__name__)


def repair(folder: Path, units: Sequence[Unit], data: DataConfig, given: TokenizerFiles | None, workers: int) -> None:
    """Makes again whatever is damaged in a finished directory, and adds the block checksums that it lacks."""
    manifest = read_manifest(folder)
    log.info("%s is already prepared. Checking its files, and that the sources still hold the same text.", folder)
    shard_bytes = manifest["settings"].get("shard_bytes", SHARD_BYTES)
    chunks = (chunk for unit in units for chunk in chunks_of(unit, data, shard_bytes))
    text = digest([chunk.text_hash for chunk in chunks if chunk.text_hash])
    problem = f"{folder} was prepared from different text than these files hold"
    require_same({"text": manifest["text_sha256"]}, {"text": text}, problem, ELSEWHERE)

    damaged = damage(folder)
    if folder / "tokenizer" in damaged:
        files = given or train_tokenizer(units, data)
        if tokenizer.fingerprint(files) != manifest["tokenizer"]["sha256"]:
            raise UserError(f"The tokenizer of {folder} is damaged, and could not be made again. {ELSEWHERE}")
        log.warning("Restoring the damaged %s.", folder / "tokenizer")
        _keep(folder, [f"tokenizer/{name}" for name in tokenizer.read_files(folder / "tokenizer")])
        tokenizer.write_files(files, folder / "tokenizer")
    entries = {folder / split / entry["name"]: entry for split in SPLITS for entry in manifest[split]["shards"]}
    encoder = encoder_for(tokenizer.read_files(folder / "tokenizer"), manifest["settings"])
    for prefix, entry in entries.items():
        if prefix in damaged:
            log.warning("Making the damaged shard %s again.", prefix)
            unit, shard = map(int, prefix.name.split("-"))
            own = (chunk for chunk in chunks_of(units[unit], data, shard_bytes) if chunk.shard == shard)
            _remake(
                prefix,
                entry["sha256"],
                encode_chunks(own, encoder, workers),
                id_dtype(encoder.vocab_size, encoder.has_marks),
            )
        elif not sums_path(prefix).exists() and os.access(prefix.parent, os.W_OK):
            write_sums(prefix, entry["sha256"])
    remove_working_files(folder, [UNFINISHED])


def _keep(folder: Path, names: list[str]) -> None:
    """Beside the directory, which gets copied around, and hidden, so that it is never read as a source."""
    beside = folder.resolve().with_name(f".{folder.resolve().name}.changed")
    set_aside(folder, names, "its change may have been deliberate", within=beside)


def _remake(prefix: Path, sha256: str, results: Iterator[tuple[Chunk, Encoded]], dtype: np.dtype) -> None:
    staging = prefix.parents[1] / UNFINISHED
    for folder in (staging, prefix.parent):
        folder.mkdir(exist_ok=True)
    writer = ShardWriter(prefix, staging, dtype)
    try:
        for _, encoded in results:
            writer.add(*encoded[prefix.parent.name])
        if writer.sha256 != sha256:
            raise UserError(f"{prefix}.bin is damaged, and its text now gives other tokens. {ELSEWHERE}")
        names = [f"{prefix.parent.name}/{prefix.name}{suffix}" for suffix in (".bin", ".idx")]
        _keep(prefix.parents[1], names)
        writer.publish()
    finally:
        writer.discard()
