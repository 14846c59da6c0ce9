"""Writes a Hugging Face model directory a few rows at a time, and verifies it before renaming it into place."""

import dataclasses
import math
from pathlib import Path

import torch

from pretrain.checkpoint.blocks import row_blocks
from pretrain.common.errors import UserError
from pretrain.common.files import user_path, write_json
from pretrain.common.ownership import published_folder
from pretrain.common.progress import Progress
from pretrain.data import tokenizer as tokenizers
from pretrain.hf.export import metadata
from pretrain.hf.export.folding import foldable_tables, folded_rows
from pretrain.hf.export.metadata import Storage
from pretrain.hf.export.read_back import check_export
from pretrain.hf.export.remote_code import write_code, write_plugins
from pretrain.hf.export.replacing import require_free
from pretrain.hf.export.sources import Source, open_source
from pretrain.hf.export.tensor_file import TensorFile
from pretrain.hf.folder import companions
from pretrain.hf.folder.foreign import llama_name
from pretrain.hf.folder.origin import record_export
from pretrain.hf.folder.reader import DTYPES, INDEX, ModelFolder, stored_parts, stored_shapes
from pretrain.hf.model.keys import why_no_recall
from pretrain.model.decoder import tensor_shapes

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
    trim_vocabulary: bool = False,
    tables: str | None = None,
    cache: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    require_free(out, user_path(name), overwrite)
    source = open_source(name)
    if source.folded and not fold:
        raise UserError(
            f"{source.path} is folded, and folding cannot be undone. Export the original checkpoint with --unfolded."
        )
    if table_bits and not (fold and source.arch.has_tables):
        reason = "--unfolded keeps them for training" if source.arch.has_tables else f"{source.path} has none"
        raise UserError(f"--table-bits quantises folded tables, but {reason}. Remove that option.")
    source = _with_defaults(source, tables, cache)
    files = _tokenizer_files(source, tokenizer)
    encoder = tokenizers.Encoder(files)
    if encoder.vocab_size > source.arch.vocab_size:
        raise UserError(
            f"The tokenizer has a vocabulary of {encoder.vocab_size:,}, but the model's is {source.arch.vocab_size:,}."
        )
    if trim_vocabulary:
        source = _without_spare_ids(source, encoder.vocab_size)
    folded = fold and (source.folded or bool(foldable_tables(source)))
    storage = Storage(DTYPES[dtype or source.dtype], folded, table_bits)
    with published_folder(out) as folder:
        tokenizers.write_files(_with_companions(files, source), folder)
        metadata.write(folder, source, encoder, storage)
        if not source.arch.is_llama:
            write_code(folder, source.needed_plugins)
        write_plugins(folder, source.plugins)
        _write_tensors(folder, source, storage, shard_bytes)
        check_export(ModelFolder(folder, source.arch.plugin_parts), source, storage.dtype)
        record_export(folder, source.origin)


def _with_defaults(source: Source, tables: str | None, cache: str | None) -> Source:
    """For `from_pretrained`. Without a new choice, an export keeps its own."""
    if tables in ("host", "mapped") and not source.arch.has_tables:
        raise UserError(f"--tables {tables} needs a model with tables, but {source.path} has none. Remove that option.")
    if cache == "recall" and (reason := why_no_recall(source.arch, source.settings)):
        raise UserError(f"--cache recall cannot be used: {reason}. Remove that option.")
    chosen = {key: value for key, value in (("table_location", tables), ("cache_kind", cache)) if value}
    return source if source.arch.is_llama else dataclasses.replace(source, settings=source.settings | chosen)


def _with_companions(files: tokenizers.TokenizerFiles, source: Source) -> dict[str, bytes]:
    templates = companions.chat_templates(source.companions)
    # A model that was tuned on a template must go on getting the same IDs for it.
    keeps_spaces = bool(templates) and companions.has_space_after_special_tokens(source.companions)
    if source.tokenizer != source.companions and (trained_on := companions.chat_templates(source.tokenizer)):
        templates, keeps_spaces = templates | trained_on, False
    return tokenizers.for_export(files, keeps_spaces) | templates | companions.special_tokens(source.companions, files)


def _without_spare_ids(source: Source, size: int) -> Source:
    """They are the last rows of every weight that has one for each ID."""
    arch = dataclasses.replace(source.arch, vocab_size=size)
    shapes = tensor_shapes(arch, source.folded)

    def rows(name: str, wanted: slice) -> torch.Tensor:
        return source.rows(name, slice(*wanted.indices(shapes[name][0])[:2]))

    return dataclasses.replace(source, arch=arch, rows=rows)


def _tokenizer_files(source: Source, given: str | None) -> tokenizers.TokenizerFiles:
    if not given and source.companions != source.tokenizer and companions.has_tokenizer(source.companions):
        inherited = tokenizers.tokenizer_files(str(source.companions))
        if source.tokenizer is None or _adds_tokens(inherited, tokenizers.read_files(source.tokenizer)):
            return inherited
    if not (given or source.tokenizer):
        raise UserError(
            f"{source.path} has no tokenizer. Give the one that its data was prepared with, using --tokenizer."
        )
    files = tokenizers.tokenizer_files(given or str(source.tokenizer))
    trained_with = tokenizers.read_files(source.tokenizer) if given and source.tokenizer else {}
    if tokenizers.DEFINITION in trained_with and (clash := tokenizers.disagreement(trained_with, files)):
        raise UserError(f"{source.path} was trained with another tokenizer than {given}: {clash}. Remove --tokenizer.")
    return files


def _adds_tokens(inherited: tokenizers.TokenizerFiles, trained_with: tokenizers.TokenizerFiles) -> bool:
    is_larger = tokenizers.Encoder(inherited).vocab_size > tokenizers.Encoder(trained_with).vocab_size
    return is_larger and not tokenizers.disagreement(inherited, trained_with)


def _write_tensors(folder: Path, source: Source, storage: Storage, shard_bytes: int) -> None:
    arch, (dtype, fold, bits) = source.arch, storage
    stored_as = llama_name if arch.is_llama else str
    shapes, to_fold = tensor_shapes(arch, fold), foldable_tables(source) if fold else {}
    # By weight, the shape and dtype of each tensor that stores it.
    parts: dict[str, dict[str, tuple[tuple[int, ...], torch.dtype]]] = {name: {} for name in shapes}
    for name, shape in stored_shapes(arch, fold, bits).items():
        weight = name if name in shapes else f"{name.rpartition('.')[0]}.weight"
        parts[weight][stored_as(name)] = shape, torch.uint8 if weight != name and name.endswith("codes") else dtype
    sizes = {
        name: sum(math.prod(shape) * kind.itemsize for shape, kind in stored.values()) for name, stored in parts.items()
    }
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
