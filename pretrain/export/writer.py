"""Writes a Hugging Face model directory one tensor at a time, and verifies it before renaming it into place."""

import math
import os
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from pretrain.data import tokenizer as tokenizers
from pretrain.errors import UserError
from pretrain.export import metadata
from pretrain.export.folding import ROWS_AT_A_TIME, foldable_tables, folded_table, looked_up_rows
from pretrain.export.model_folder import DTYPES, INDEX, ModelFolder, llama_name
from pretrain.export.origin import record_export
from pretrain.export.remote_code import write_code
from pretrain.export.sources import Source, is_run_or_checkpoint, open_source
from pretrain.files import published_folder, user_path, write_json
from pretrain.model.decoder import tensor_shapes
from pretrain.progress import Progress

SHARD_BYTES = 2**30


def export(
    name: str,
    out: Path,
    *,
    dtype: str | None = None,
    fold: bool = True,
    tokenizer: str | None = None,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    _require_free(out, user_path(name), overwrite)
    source = open_source(name)
    if source.folded and not fold:
        raise UserError(
            f"{source.path} is folded, and folding cannot be undone. Export the original checkpoint with --unfolded."
        )
    files = _tokenizer_files(source, tokenizer)
    encoder = tokenizers.Encoder(files)
    if encoder.vocab_size > source.arch.vocab_size:
        raise UserError(
            f"The tokenizer has a vocabulary of {encoder.vocab_size:,}, but the model's is {source.arch.vocab_size:,}."
        )
    fold, stored = fold and source.arch.has_tables, DTYPES[dtype or source.dtype]
    with published_folder(out) as folder:
        tokenizers.write_files(files, folder)
        metadata.write(folder, source, encoder, fold, stored)
        if not metadata.is_llama(source.arch):
            write_code(folder)
        _write_tensors(folder, source, fold, stored, shard_bytes)
        check_export(ModelFolder(folder), source, stored)
        record_export(folder, source.origin)


def _require_free(out: Path, source: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    is_model = out.is_dir() and any(out.glob("*.safetensors")) and not is_run_or_checkpoint(out)
    if not is_model or source.resolve().is_relative_to(out.resolve()):
        raise UserError(f"{out} exists and is not an earlier export, or is the source itself. Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} already holds a model. Choose another --out, or add --overwrite.")
    if folders := [path.name for path in out.iterdir() if path.is_dir() and path.name != "__pycache__"]:
        raise UserError(f"--overwrite would delete {out / folders[0]}, which is not part of an export. Move it first.")


def _tokenizer_files(source: Source, given: str | None) -> tokenizers.TokenizerFiles:
    if not (given or source.tokenizer):
        raise UserError(
            f"{source.path} has no tokenizer. Give the one that its data was prepared with, using --tokenizer."
        )
    files = tokenizers.tokenizer_files(given or str(source.tokenizer))
    own = tokenizers.read_files(source.tokenizer) if given and source.tokenizer else {}
    if tokenizers.DEFINITION in own and (clash := tokenizers.disagreement(own, files)):
        raise UserError(f"{source.path} was trained with another tokenizer than {given}: {clash}. Remove --tokenizer.")
    return files


def _write_tensors(folder: Path, source: Source, fold: bool, dtype: torch.dtype, shard_bytes: int) -> None:
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in tensor_shapes(source.arch, fold).items()}
    shards: list[list[str]] = [[]]
    for name, size in sizes.items():
        if shards[-1] and sum(sizes[other] for other in shards[-1]) + size > shard_bytes:
            shards.append([])
        shards[-1].append(name)
    stored_as = llama_name if metadata.is_llama(source.arch) else str
    to_fold = foldable_tables(source) if fold else {}

    def exported(name: str) -> Tensor:
        if name in to_fold:
            return folded_table(source, to_fold[name], dtype)
        return source.tensor(name).to(dtype, copy=True)

    weight_map: dict[str, str] = {}
    with Progress("exporting", sum(sizes.values()), "B") as progress:
        for number, names in enumerate(shards, start=1):
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
            tensors = {stored_as(name): exported(name) for name in names}
            _save(tensors, folder / file)
            # safetensors makes its files private, whatever the umask.
            (folder / file).chmod((folder / "config.json").stat().st_mode)
            weight_map |= dict.fromkeys(tensors, file)
            del tensors
            progress.reach(progress.done + sum(sizes[name] for name in names))
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # it wraps the system's error in one of its own
        if not (match := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(match[1]), os.strerror(int(match[1]))) from error


@torch.no_grad()
def check_export(written: ModelFolder, source: Source, dtype: torch.dtype) -> None:
    """Reads the directory back. Each folded table must give, for every token, what the unfolded layer looks up."""
    if written.arch != source.arch:
        raise RuntimeError(f"The export describes {written.arch}, not {source.arch}")
    folded = foldable_tables(source) if written.folded else {}
    for name in tensor_shapes(written.arch, written.folded):
        found = written.tensor(name)
        wanted = looked_up_rows(source, folded[name]) if name in folded else source.tensor(name)
        for found_rows, wanted_rows in zip(found.split(ROWS_AT_A_TIME), wanted.split(ROWS_AT_A_TIME), strict=True):
            if not found_rows.isfinite().all():
                raise UserError(f"{name} in {source.path} is not finite. Export an earlier checkpoint.")
            if not torch.equal(found_rows, wanted_rows.to(dtype)):
                raise UserError(
                    f"{name} did not read back with the expected values, so no export was saved. Check the disk."
                )
