"""Writes a Hugging Face model directory a few rows at a time, and verifies it before renaming it into place."""

import math
from pathlib import Path

import torch

from pretrain.checkpoint.blocks import row_blocks
from pretrain.data import tokenizer as tokenizers
from pretrain.errors import UserError
from pretrain.export import metadata
from pretrain.export.folding import foldable_tables, folded_rows
from pretrain.export.metadata import Storage
from pretrain.export.model_folder import DTYPES, INDEX, ModelFolder, llama_name, stored_parts, stored_shapes
from pretrain.export.origin import record_export
from pretrain.export.read_back import check_export
from pretrain.export.remote_code import write_code, write_plugins
from pretrain.export.sources import Source, is_run_or_checkpoint, open_source
from pretrain.export.tensor_file import TensorFile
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
    folded = fold and (source.folded or bool(foldable_tables(source)))
    storage = Storage(DTYPES[dtype or source.dtype], folded, table_bits)
    with published_folder(out) as folder:
        tokenizers.write_files(tokenizers.for_export(files) | source.chat_templates, folder)
        metadata.write(folder, source, encoder, storage)
        if not metadata.is_llama(source.arch):
            write_code(folder, source.needed_plugins)
        write_plugins(folder, source.plugins)
        _write_tensors(folder, source, storage, shard_bytes)
        check_export(ModelFolder(folder, source.arch.plugin_parts), source, storage.dtype)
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
    stored_as = llama_name if metadata.is_llama(arch) else str
    shapes, to_fold = tensor_shapes(arch, fold), foldable_tables(source) if fold else {}
    # By weight, the shape and dtype of each tensor that stores it.
    parts: dict[str, dict[str, tuple[tuple[int, ...], torch.dtype]]] = {name: {} for name in shapes}
    for name, shape in stored_shapes(arch, fold, bits).items():
        module, _, part = name.rpartition(".")
        parts[f"{module}.weight"][stored_as(name)] = shape, torch.uint8 if part == "codes" else dtype
    sizes = {name: sum(math.prod(shape) * kind.itemsize for shape, kind in own.values()) for name, own in parts.items()}
    shards: list[list[str]] = [[]]
    for name, size in sizes.items():
        if shards[-1] and sum(sizes[other] for other in shards[-1]) + size > shard_bytes:
            shards.append([])
        shards[-1].append(name)

    def write_weight(file: TensorFile, name: str, progress: Progress) -> None:
        for rows in row_blocks(shapes[name]):
            values = folded_rows(source, to_fold[name], rows) if name in to_fold else source.rows(name, rows)
            for part, block in stored_parts(name, values, arch, dtype, bits).items():
                file.write(stored_as(part), rows.start, block)
                progress.reach(progress.done + block.nbytes)

    weight_map: dict[str, str] = {}
    with Progress("exporting", sum(sizes.values()), "B") as progress:
        for number, names in enumerate(shards, start=1):
            path = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
            tensors = {part: kind for name in names for part, kind in parts[name].items()}
            with (folder / path).open("wb") as opened:
                file = TensorFile(opened, tensors)
                for name in names:
                    write_weight(file, name, progress)
            weight_map |= dict.fromkeys(tensors, path)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})
