"""Identifies the model's code by what it computes, so that an edit shows and a comment or an upgrade does not.

The result is stored in checkpoints and exports, so the tiny model and its weights must never change.
"""

import dataclasses
import functools
import itertools
import zlib
from typing import Any

import torch
from torch import Tensor

from pretrain.common.provenance import CONTEXT_CODE, MODEL_CODE, Origin, require_same
from pretrain.model.context import training_contexts
from pretrain.model.decoder import Decoder, meta_model
from pretrain.model.from_plugin import PluginModule
from pretrain.model.layers import Layers
from pretrain.model.lookback import document_depth
from pretrain.model.part import Place
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.block import BlockSpec
from pretrain.model.spec.plugin_parts import PluginPart
from pretrain.model.weights import Module, declared_weights

TOKENS, VOCABULARY, OUTPUTS = (3, 1, 4, 1, 5, 0), 7, 8
# The longer one takes attention in blocks.
LENGTHS, DOCUMENT_STARTS = (24, 520), (0, 7, 9, 20)
# Sizes, and numbers that may be edited. Every other field keeps its value, since it may choose which code runs.
TINY: dict[str, Any] = {
    **{"num_heads": 2, "intermediate_size": 8, "vocab_size": VOCABULARY},
    **{"ngram_rows": 5, "engram_heads": 2, "engram_head_dim": 4, "engram_rows": 5, "latent_size": 6},
    **{"latent_rope_size": 4, "window": None, "rope_theta": 10_000.0, "norm_eps": 1e-6, "memory_norm_eps": 1e-5},
    **{"memory_layers": None, "ngram_layers": None, "attnres_block_size": 1, "tie_embeddings": False},
    **{"sliding_rope_theta": None, "experts_per_token": 2, "expert_size": 8, "router_scale": 1.5},
}


def model_origin(arch: Architecture) -> dict[str, list[float]]:
    """Entries of an origin."""
    return {MODEL_CODE: model_code(arch), CONTEXT_CODE: context_code(arch)}


def model_code(arch: Architecture) -> list[float]:
    """A few outputs of a model with two layers and fixed weights that has the same switches."""
    layers = {part: block for block in arch.blocks for part in block.parts.values() if isinstance(part, PluginPart)}
    of_plugins = [value for part, block in layers.items() for value in _plugin_outputs(part, block)]
    return [*_outputs(_tiny(arch), arch.loaded_parts), *of_plugins]


def context_code(arch: Architecture) -> list[float]:
    """The same with documents, a window, grouped heads and layers that differ, at every position of two lengths."""
    tiny = dataclasses.replace(
        _tiny(arch, kv_heads=1 if arch.attention == "latent" else 2),
        hidden_size=4 * arch.head_dim,
        num_layers=3,
        num_heads=4,
        window=arch.window and 5,
        rope_theta=300.0,
        sliding_rope_theta=arch.sliding_rope_theta and 40.0,
        memory_layers=arch.memory_layers and (0, 2),
        ngram_layers=arch.ngram_layers and (2,),
        attnres_block_size=min(arch.attnres_block_size, 3),
    )
    return list(_long_outputs(tiny, arch.loaded_parts))


def _tiny(arch: Architecture, kv_heads: int = 1) -> Architecture:
    kinds = tuple(sorted(set(arch.layer_types or ())))
    return dataclasses.replace(
        arch,
        **TINY,
        num_experts=arch.num_experts and 4,
        num_layers=max(len(kinds), 2),
        num_kv_heads=kv_heads,
        layer_types=kinds or None,
        linear_memory=bool(set(arch.state_layers) & set(arch.table_layers)),
        linear_key_heads=1,
        linear_value_heads=kv_heads if arch.ngram_shared else 2,
        linear_head_dim=None if arch.ngram_shared else arch.linear_head_dim,
        shared_experts=min(arch.shared_experts, 1),
        dense_layers=min(arch.dense_layers, 1),
        hidden_size=2 * arch.head_dim,
        engram_layers=arch.engram_layers and (1,),
        per_layer_size=arch.per_layer_size and 4,
        mixer=None,
        mixer_layers=None,
        feed_forward=None,
        feed_forward_layers=None,
    )


def require_same_model_code(recorded: Origin, arch: Architecture, path: object) -> None:
    advice = (
        "Undo the edit to pretrain/model, or use the checkout that trained it. A Slurm job's is in the run's slurm "
        "directory. Give an edited rule a new name."
    )
    require_same(recorded, model_origin(arch), f"{path} was trained with other code", advice)


@functools.cache
@torch.no_grad()
def _outputs(arch: Architecture, _parts: tuple[object, ...]) -> tuple[float, ...]:
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        ids = torch.tensor([TOKENS])
        hidden = _decoder(arch).with_resident_tables(ids).hidden
        return tuple(round(value, 9) for value in hidden[0, -2:, : OUTPUTS // 2].nan_to_num().flatten().tolist())


@functools.cache
@torch.no_grad()
def _long_outputs(arch: Architecture, _parts: tuple[object, ...]) -> tuple[float, ...]:
    outputs: list[float] = []
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        decoder = _decoder(arch)
        for length, masks_documents in itertools.product(LENGTHS, (False, True)):
            ids = (torch.arange(length).square() // 3 % VOCABULARY)[None]
            boundaries = torch.tensor([*DOCUMENT_STARTS, length], dtype=torch.int32) if masks_documents else None
            is_start = torch.isin(torch.arange(length), torch.tensor(DOCUMENT_STARTS if masks_documents else [0]))
            decoded = decoder.with_resident_tables(ids, boundaries=boundaries, depth=document_depth(is_start[None]))
            hidden = decoded.hidden.nan_to_num().flatten()
            outputs += (_waves(2 * len(hidden), 1).view(2, -1) @ hidden / len(hidden) ** 0.5).tolist()
    return tuple(round(value, 9) for value in outputs)


@functools.cache
@torch.no_grad()
def _plugin_outputs(part: PluginPart, block: BlockSpec) -> tuple[float, ...]:
    """At the model's own shape and in fp32, since a plugin's layer need work in no other."""
    with torch.device("meta"):
        module = PluginModule(part, Layers(), Place("probe"))
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        x = _waves(LENGTHS[0] * part.shape.hidden_size, 1).view(1, LENGTHS[0], -1).float()
        output, loss = _filled(module.float())(x, {}, training_contexts([block], x)[0])
    values = torch.cat([output[0, -2:, : OUTPUTS // 2].flatten(), loss[0, -1:]]).nan_to_num()
    # Small enough that another CPU's rounding stays within what `provenance` tolerates.
    return tuple(round(value, 9) for value in (values.asinh() * 1e-2).tolist())


def _decoder(arch: Architecture) -> Decoder:
    return _filled(meta_model(arch).double()).model


def _filled(model: Module) -> Module:
    for declared in declared_weights(model.to_empty(device="cpu")):
        name, weight, role = declared.name, declared.tensor, declared.role
        scale = weight.shape[-1] ** -0.5 if weight.dim() >= 2 and len(weight) != VOCABULARY else 0.5
        values = _waves(weight.numel(), zlib.crc32(name.encode()) % 997).view_as(weight)
        weight.copy_((role.initial_value or 0) + scale * values)
    return model


def _waves(count: int, phase: int) -> Tensor:
    """Not from a random generator, whose numbers a later torch may change."""
    return (torch.arange(count, dtype=torch.float64).square() * 0.618 + phase).sin()
