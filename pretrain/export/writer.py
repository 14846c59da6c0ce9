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
from pretrain.export.folding import ROWS_AT_A_TIME, foldable_tables, folded_table
from pretrain.export.metadata import Storage
from pretrain.export.model_folder import DTYPES, INDEX, ModelFolder, llama_name, part_name, stored_shapes, table_names
from pretrain.export.origin import record_export
from pretrain.export.read_back import check_export
from pretrain.export.remote_code import write_code
from pretrain.export.sources import Source, is_run_or_checkpoint, open_source
from pretrain.files import published_folder, user_path, write_json
from pretrain.model.decoder import tensor_shapes
from pretrain.model.quantization import quantize
from pretrain.progress import Progress

SHARD_BYTES = 2**30


def export(
    name: str,
    out: Path,
    *,
    dtype: str | None = None,
    fold: bool = True,
    table_bits: int | None = None,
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
    if table_bits and not (fold and source.arch.has_tables):
        reason = "--unfolded keeps them for training" if source.arch.has_tables else f"{source.path} has none"
        raise UserError(f"--table-bits quantises folded tables, but {reason}. Remove that option.")
    files = _tokenizer_files(source, tokenizer)
    encoder = tokenizers.Encoder(files)
    if encoder.vocab_size > source.arch.vocab_size:
        raise UserError(
            f"The tokenizer has a vocabulary of {encoder.vocab_size:,}, but the model's is {source.arch.vocab_size:,}."
        )
    storage = Storage(DTYPES[dtype or source.dtype], fold and source.arch.has_tables, table_bits)
    with published_folder(out) as folder:
        tokenizers.write_files(tokenizers.for_export(files) | source.chat_templates, folder)
        metadata.write(folder, source, encoder, storage)
        if not metadata.is_llama(source.arch):
            write_code(folder)
        _write_tensors(folder, source, storage, shard_bytes)
        check_export(ModelFolder(folder), source, storage.dtype)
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


def _write_tensors(folder: Path, source: Source, storage: Storage, shard_bytes: int) -> None:
    arch, (dtype, fold, bits) = source.arch, storage
    quantized = table_names(arch) if bits else []
    sizes = dict.fromkeys(tensor_shapes(arch, fold), 0)
    for name, shape in stored_shapes(arch, fold, bits).items():
        module, _, part = name.rpartition(".")
        sizes[f"{module}.weight"] += math.prod(shape) * (1 if part == "codes" else dtype.itemsize)
    shards: list[list[str]] = [[]]
    for name, size in sizes.items():
        if shards[-1] and sum(sizes[other] for other in shards[-1]) + size > shard_bytes:
            shards.append([])
        shards[-1].append(name)
    stored_as = llama_name if metadata.is_llama(source.arch) else str
    to_fold = foldable_tables(source) if fold else {}

    def exported(name: str) -> dict[str, Tensor]:
        wanted = torch.float32 if name in quantized else dtype
        values = (
            folded_table(source, to_fold[name], wanted)
            if name in to_fold
            else source.tensor(name).to(wanted, copy=True)
        )
        if not (bits and name in quantized):
            return {stored_as(name): values}
        codes, scales = zip(
            *(quantize(rows, arch.head_dim, bits, dtype) for rows in values.split(ROWS_AT_A_TIME)), strict=True
        )
        return {part_name(name, "codes"): torch.cat(codes), part_name(name, "scales"): torch.cat(scales)}

    weight_map: dict[str, str] = {}
    with Progress("exporting", sum(sizes.values()), "B") as progress:
        for number, names in enumerate(shards, start=1):
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
            tensors = {key: values for name in names for key, values in exported(name).items()}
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
