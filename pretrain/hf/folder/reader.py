"""Reads Hugging Face model directories, a tensor at a time: our exports, the paper author's format, and Llamas."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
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
from pretrain.config.schema import ModelConfig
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
AUTHORS_TYPE = "memory"
# In elements. Quantising tries several ranges at once, in fp32.
QUANTIZED_AT_A_TIME = 2**19
LLAMA_PARTS = {
    "embeddings": "embed_tokens",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn": "self_attn",
}


def llama_name(name: str) -> str:
    return ".".join(LLAMA_PARTS.get(part, part) for part in name.split("."))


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
        self._stored_as = {
            name: llama_name(name) if self.settings["model_type"] == "llama" else name for name in shapes
        }
        for name, stored in self._stored_as.items():
            if stored not in self._files:
                raise UserError(f"{path} lacks the tensor {stored}. Copy or export the model again.")
            if (found := tuple(self._slice(name).get_shape())) != shapes[name]:
                raise UserError(f"{path}: {stored} has shape {found}, but config.json implies {shapes[name]}.")
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        known = set(self._stored_as.values())
        if extra := [name for name in self._files if name not in known and not re.search(r"rotary.*inv_freq$", name)]:
            raise UserError(f"{path} has the tensor {extra[0]}, which is not part of this architecture.")
        if tied:  # for a run that starts from this model and unties the two
            self._stored_as["lm_head.weight"] = self._stored_as["model.embeddings.weight"]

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
        return name in self._stored_as

    def tensor(self, name: str) -> Tensor:
        return self.rows(name, slice(None))

    def rows(self, name: str, rows: slice) -> Tensor:
        return self._slice(name)[rows]

    def fill(self, slices: Iterable[TensorSlice]) -> None:
        for part in slices:
            part.values.copy_(self._slice(part.key.removeprefix("weights/"))[part.box])

    def _slice(self, name: str) -> Any:
        stored = self._stored_as[name]
        return safe_open(self._files[stored], "pt").get_slice(stored)


def architecture_of(settings: dict[str, Any], path: Path) -> Architecture:
    readers = {MODEL_TYPE: architecture_fields, AUTHORS_TYPE: _authors_fields, "llama": _llama_fields}
    if settings["model_type"] not in readers:
        raise UserError(
            f"{path} has model_type {settings['model_type']}. The supported types are {', '.join(readers)}."
        )
    reason = "its weights are quantised" if settings.get("quantization_config") else why_unsupported(settings)
    if reason:
        raise UserError(f"{path} cannot be used: {reason}.")
    try:
        return validate_section(ModelConfig, readers[settings["model_type"]](settings), str(path)).architecture
    except KeyError as error:
        raise UserError(f"{path} has no {error.args[0]}.") from None


def _authors_fields(settings: dict[str, Any]) -> dict[str, Any]:
    fields = architecture_fields(settings) | {"attention": "memory"}
    if fields.get("intermediate_size") is None:
        width = int(settings["hidden_size"] * (settings.get("hidden_ratio") or 4) * 2 / 3)
        fields["intermediate_size"] = math.ceil(width / 256) * 256
    return fields


def _llama_fields(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("sliding_window"):
        raise UserError("The model has a sliding_window, which transformers' Llama applies only to its cache.")
    return {key: settings[key] for key in ("hidden_size", "intermediate_size", "vocab_size")} | {
        "attention": "standard",
        "num_layers": settings["num_hidden_layers"],
        "num_heads": settings["num_attention_heads"],
        "num_kv_heads": settings.get("num_key_value_heads"),
        "head_dim": settings.get("head_dim"),
        "rope_theta": rope_parameters(settings)["rope_theta"],
        "norm_eps": settings.get("rms_norm_eps", 1e-6),
    }
