"""Identifies the model's code by what it computes, so that an edit shows and a comment or an upgrade does not.

The result is stored in checkpoints and exports, so the tiny model and its weights must never change.
"""

import dataclasses
import functools
import zlib
from typing import Any

import torch

from pretrain.model.architecture import Architecture
from pretrain.model.decoder import meta_model
from pretrain.model.kernels import causal_mask
from pretrain.model.parts import loaded_part
from pretrain.model.roles import declared_weights
from pretrain.provenance import MODEL_CODE, Origin, require_same

TOKENS, VOCABULARY, OUTPUTS = (3, 1, 4, 1, 5, 0), 7, 8
# The fields that choose which code runs. The others are numbers that users may edit in an export's config.json.
SWITCHES = (
    *("attention", "qk_norm", "gate", "value_source", "memory_target", "memory_norm", "memory_mix", "residual"),
    *("head_dim", "memory_gate", "ngram_orders", "ngram_shared", "ngram_index", "engram_orders"),
)


def model_code(arch: Architecture) -> list[float]:
    """A few outputs of a model with two layers and fixed weights that has the same switches."""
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
    parts = arch.mix, *(loaded_part(*part) for part in arch.plugin_parts.items())
    return list(_outputs(Architecture(hidden_size=2 * arch.head_dim, **switches | shape), parts))


def require_same_model_code(recorded: Origin, arch: Architecture, path: object) -> None:
    advice = (
        "Undo the edit to pretrain/model, or use the checkout that trained it. A Slurm job's is in the run's slurm "
        "directory. Give an edited rule a new name."
    )
    require_same(recorded, {MODEL_CODE: model_code(arch)}, f"{path} was trained with other code", advice)


@functools.cache
@torch.no_grad()
def _outputs(arch: Architecture, _parts: tuple[object, ...]) -> tuple[float, ...]:
    """The parts are in the cache's key, since a program may replace them."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        model = meta_model(arch).double().to_empty(device="cpu")
        for name, module, role in declared_weights(model):
            weight = module.get_parameter("weight")
            # Not a random generator, whose numbers a later torch may change.
            angles = (
                torch.arange(weight.numel(), dtype=torch.float64).square() * 0.618 + zlib.crc32(name.encode()) % 997
            )
            scale = weight.shape[-1] ** -0.5 if weight.dim() == 2 and len(weight) != VOCABULARY else 0.5
            weight.copy_((role.initial_value or 0) + scale * angles.sin().view_as(weight))
        ids, decoder = torch.tensor([TOKENS]), model.model
        hidden = decoder.with_resident_tables(ids, causal_mask(ids))
        return tuple(round(value, 9) for value in hidden[0, -2:, : OUTPUTS // 2].nan_to_num().flatten().tolist())
