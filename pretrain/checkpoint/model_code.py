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

from pretrain.model.architecture import Architecture
from pretrain.model.decoder import Decoder, meta_model
from pretrain.model.kernels import causal_mask
from pretrain.model.lookback import document_depth
from pretrain.model.parts import loaded_part
from pretrain.model.roles import declared_weights
from pretrain.provenance import CONTEXT_CODE, MODEL_CODE, Origin, require_same

TOKENS, VOCABULARY, OUTPUTS = (3, 1, 4, 1, 5, 0), 7, 8
# The longer one takes attention in blocks.
LENGTHS, DOCUMENT_STARTS = (24, 520), (0, 7, 9, 20)
# The fields that choose which code runs. The others are numbers that users may edit in an export's config.json.
SWITCHES = (
    *("attention", "qk_norm", "gate", "value_source", "memory_target", "memory_norm", "memory_mix", "residual"),
    *("head_dim", "memory_gate", "ngram_orders", "ngram_shared", "ngram_index", "engram_orders"),
)


def model_origin(arch: Architecture) -> dict[str, list[float]]:
    """Entries of an origin."""
    return {MODEL_CODE: model_code(arch), CONTEXT_CODE: context_code(arch)}


def model_code(arch: Architecture) -> list[float]:
    """A few outputs of a model with two layers and fixed weights that has the same switches."""
    return list(_outputs(_tiny(arch), _parts_of(arch)))


def context_code(arch: Architecture) -> list[float]:
    """The same with documents, a window, grouped heads and layers that differ, at every position of two lengths."""
    tiny = dataclasses.replace(
        _tiny(arch),
        hidden_size=4 * arch.head_dim,
        num_layers=3,
        num_heads=4,
        num_kv_heads=1 if arch.attention == "latent" else 2,
        window=arch.window and 5,
        rope_theta=300.0,
        memory_layers=arch.memory_layers and (0, 2),
        ngram_layers=arch.ngram_layers and (2,),
        attnres_block_size=min(arch.attnres_block_size, 3),
    )
    return list(_long_outputs(tiny, _parts_of(arch)))


def _parts_of(arch: Architecture) -> tuple[object, ...]:
    """They go into the caches' keys, since a program may replace them."""
    return arch.mix, *(loaded_part(*part) for part in arch.plugin_parts.items())


def _tiny(arch: Architecture) -> Architecture:
    switches = {name: value for name, value in dataclasses.asdict(arch).items() if name in SWITCHES}
    shape: dict[str, Any] = {
        "num_layers": 2,
        "num_heads": 2,
        "num_kv_heads": 1,
        "intermediate_size": 8,
        "vocab_size": VOCABULARY,
        "ngram_rows": 5,
        "engram_layers": arch.engram_layers and (1,),
        "engram_heads": 2,
        "engram_head_dim": 4,
        "engram_rows": 5,
        "per_layer_size": arch.per_layer_size and 4,
        "latent_size": 6,
        "latent_rope_size": 4,
    }
    return Architecture(hidden_size=2 * arch.head_dim, **switches | shape)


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
        hidden = _decoder(arch).with_resident_tables(ids, causal_mask(ids))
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
            mask = causal_mask(ids, window=arch.window, boundaries=boundaries)
            hidden = decoder.with_resident_tables(ids, mask, document_depth(is_start[None])).nan_to_num().flatten()
            outputs += (_waves(2 * len(hidden), 1).view(2, -1) @ hidden / len(hidden) ** 0.5).tolist()
    return tuple(round(value, 9) for value in outputs)


def _decoder(arch: Architecture) -> Decoder:
    model = meta_model(arch).double().to_empty(device="cpu")
    for name, module, role in declared_weights(model):
        weight = module.get_parameter("weight")
        scale = weight.shape[-1] ** -0.5 if weight.dim() == 2 and len(weight) != VOCABULARY else 0.5
        values = _waves(weight.numel(), zlib.crc32(name.encode()) % 997).view_as(weight)
        weight.copy_((role.initial_value or 0) + scale * values)
    return model.model


def _waves(count: int, phase: int) -> Tensor:
    """Not from a random generator, whose numbers a later torch may change."""
    return (torch.arange(count, dtype=torch.float64).square() * 0.618 + phase).sin()
