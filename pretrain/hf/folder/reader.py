"""Reads Hugging Face model directories, a tensor at a time: our exports, and the others' that we can run."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pretrain.checkpoint.slices import TensorSlice
from pretrain.common.errors import UserError
from pretrain.common.json_files import check_format_version, read_json
from pretrain.common.provenance import files_digest
from pretrain.config.load import validate_section
from pretrain.config.model_section import ModelConfig
from pretrain.hf.folder.foreign import LLAMA_LIKE, READERS, llama_name, names_by_expert
from pretrain.hf.folder.plugins import listed_plugins, use_stored_plugins
from pretrain.hf.model.keys import (
    EXPORT_FORMAT_VERSION,
    MODEL_TYPE,
    architecture_fields,
    rope_parameters,
    why_unsupported,
)
from pretrain.model.decoder import tensor_shapes
from pretrain.model.memory.quantization import quantize, quantized_shapes
from pretrain.model.spec.architecture import Architecture

INDEX = "model.safetensors.index.json"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# In elements. Quantising tries several ranges at once, in fp32.
QUANTIZED_AT_A_TIME = 2**19


def table_head_dims(arch: Architecture) -> dict[str, int]:
    """By each table's name, how many values of a row share a scale when it is quantised."""
    return {f"model.{name}.weight": tables.head_dim for tables in arch.table_sets for name in tables.module_names}


def stored_shapes(arch: Architecture, folded: bool, table_bits: int | None) -> dict[str, tuple[int, ...]]:
    """A quantised table is stored as two tensors."""
    head_dims, shapes = table_head_dims(arch), dict[str, tuple[int, ...]]()
    for name, shape in tensor_shapes(arch, folded).items():
        if table_bits and name in head_dims:
            parts = quantized_shapes(shape[0], shape[1], head_dims[name], table_bits)
            shapes |= {part_name(name, part): size for part, size in parts.items()}
        else:
            shapes[name] = shape
    return shapes


def stored_parts(
    name: str, rows: Tensor, arch: Architecture, dtype: torch.dtype, bits: int | None
) -> dict[str, Tensor]:
    """Some rows of a weight, as the tensors of an export hold them."""
    if not (bits and (head_dim := table_head_dims(arch).get(name))):
        return {name: rows.to(dtype)}
    codes, scales = zip(
        *(quantize(piece, head_dim, bits, dtype) for piece in rows.split(QUANTIZED_AT_A_TIME // rows.shape[1] + 1)),
        strict=True,
    )
    return {part_name(name, "codes"): torch.cat(codes), part_name(name, "scales"): torch.cat(scales)}


def part_name(weight: str, part: str) -> str:
    return weight.removesuffix("weight") + part


def model_settings(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if (folder / "checkpoints").is_dir() or (folder / "checkpoint.json").is_file():
        raise UserError(f"{folder} is a run or a checkpoint. Export it first: pretrain export {folder} --out DIR")
    if not path.is_file() or "model_type" not in (settings := read_json(path)):
        raise UserError(f"{folder} is not a model directory: it has no config.json with a model_type.")
    if settings["model_type"] == MODEL_TYPE or "pretrain_version" in settings:
        check_format_version(settings, EXPORT_FORMAT_VERSION, path)
    # transformers would download a kernel of that name from the Hub, and run it.
    if kernels := [key for key, value in settings.items() if "_implementation" in key and "/" in str(value)]:
        raise UserError(f"{path} asks for code from the Hub, in {kernels[0]}. Remove that key.")
    return settings


def tensor_files(folder: Path) -> dict[str, Path]:
    """Each tensor's file, once every file has been found whole."""
    names = ["model.safetensors"]
    if (folder / INDEX).is_file() and not (folder / names[0]).is_file():
        names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    files: dict[str, Path] = {}
    for path in (folder / name for name in names):
        if not path.is_file():
            raise UserError(
                f"{path} is missing. Copy or export the model again. Its weights must be in safetensors format."
            )
        try:
            with safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        except SafetensorError as error:
            raise UserError(f"{path} is truncated or damaged ({error}). Copy or export the model again.") from None
    return files


def weights_digest(folder: Path) -> str:
    return files_digest(sorted(set(tensor_files(folder).values())))


class ModelFolder:
    """Tensors go by our names, whatever the directory calls them."""

    def __init__(self, path: Path, loaded_parts: Mapping[str, str] | None = None) -> None:
        """The directory's plugins are not run if the caller has loaded parts of the same names."""
        self.path, self.settings = path, model_settings(path)
        self.arch = architecture_of(self.settings, path / "config.json")
        self.needed_plugins = listed_plugins(path, self.settings)
        if not self.arch.plugin_parts.items() <= (loaded_parts or {}).items():
            use_stored_plugins(path, self.needed_plugins, self.arch)
        self.folded = bool(self.settings.get("folded"))
        self.table_bits: int | None = self.settings.get("table_bits")
        if self.table_bits not in (None, 8, 4):
            raise UserError(f"{path / 'config.json'} has table_bits {self.table_bits}, but it can only be 8 or 4.")
        self._files = tensor_files(path)
        tied = bool(self.settings.get("tie_word_embeddings")) and "lm_head.weight" not in self._files
        self.arch = dataclasses.replace(self.arch, tie_embeddings=tied)
        shapes = stored_shapes(self.arch, self.folded, self.table_bits)
        self._readers: dict[str, Callable[[Any], Tensor]] = {}
        expected: dict[str, tuple[int, ...]] = {}
        for name, shape in shapes.items():
            self._readers[name], stored = self._reader_of(name, shape)
            expected |= stored
        for name, shape in expected.items():
            if name not in self._files:
                raise UserError(f"{path} lacks the tensor {name}. Copy or export the model again.")
            if (found := tuple(self._slice(name).get_shape())) != shape:
                raise UserError(f"{path}: {name} has shape {found}, but config.json implies {shape}.")
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        if extra := [
            name for name in self._files if name not in expected and not re.search(r"rotary.*inv_freq$", name)
        ]:
            raise UserError(f"{path} has the tensor {extra[0]}, which is not part of this architecture.")
        if tied:  # for a run that starts from this model and unties the two
            self._readers["lm_head.weight"] = self._readers["model.embeddings.weight"]

    def _reader_of(
        self, name: str, shape: tuple[int, ...]
    ) -> tuple[Callable[[Any], Tensor], dict[str, tuple[int, ...]]]:
        """What reads a box of the tensor, and the shapes of the stored tensors that it reads from."""
        is_foreign = self.settings["model_type"] in LLAMA_LIKE
        stored = llama_name(name) if is_foreign else name
        if is_foreign and name.endswith("router.load"):  # only our training keeps it, and it starts even
            return lambda box: torch.ones(shape)[box], {}
        if not (is_foreign and len(shape) == 3 and stored not in self._files):
            return lambda box: self._slice(stored)[box], {stored: shape}
        names = names_by_expert(stored, shape[0])

        def read(box: Any) -> Tensor:
            experts, *within = box if isinstance(box, tuple) else (box,)
            return torch.stack([torch.cat([self._slice(part)[:] for part in own])[*within] for own in names[experts]])

        return read, {part: (shape[1] // len(own), shape[2]) for own in names for part in own}

    @property
    def settings_beyond_training(self) -> dict[str, Any]:
        """What the transformers model acts on, and our training does not."""
        rope = rope_parameters(self.settings)
        found = {
            "rope_parameters": rope if rope["rope_type"] != "default" else None,
            "attention_dropout": self.settings.get("attention_dropout") or None,
            "is_causal": False if self.settings.get("is_causal") is False else None,
        }
        return {key: value for key, value in found.items() if value is not None}

    def has(self, name: str) -> bool:
        return name in self._readers

    def tensor(self, name: str) -> Tensor:
        return self.rows(name, slice(None))

    def rows(self, name: str, rows: slice) -> Tensor:
        return self._readers[name](rows)

    def fill(self, slices: Iterable[TensorSlice]) -> None:
        for part in slices:
            part.values.copy_(self._readers[part.key.removeprefix("weights/")](part.box))

    def _slice(self, stored: str) -> Any:
        return safe_open(self._files[stored], "pt").get_slice(stored)


def architecture_of(settings: dict[str, Any], path: Path) -> Architecture:
    readers = {MODEL_TYPE: architecture_fields, **READERS}
    if settings["model_type"] not in readers:
        raise UserError(
            f"{path} has model_type {settings['model_type']}. The supported types are {', '.join(readers)}."
        )
    if settings.get("use_sliding_window") is False:  # a Qwen3 then names a window that it does not use
        settings = settings | {"sliding_window": None}
    reason = "its weights are quantised" if settings.get("quantization_config") else why_unsupported(settings)
    if reason:
        raise UserError(f"{path} cannot be used: {reason}.")
    try:
        return validate_section(ModelConfig, readers[settings["model_type"]](settings), str(path)).architecture
    except KeyError as error:
        raise UserError(f"{path} has no {error.args[0]}.") from None
