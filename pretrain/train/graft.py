"""`train.graft`: tables that are added to a trained model. Their memory starts at zero, which must change nothing."""

import dataclasses
from collections.abc import Callable

import torch

from pretrain.config.schema import MEMORY_OPTIONS, PART_OPTIONS
from pretrain.errors import UserError
from pretrain.model.architecture import Architecture
from pretrain.model.decoder import meta_model, tensor_shapes
from pretrain.model.roles import Role, declared_weights


def grafted_keys(trained: Architecture, ours: Architecture) -> list[str]:
    """The fields in which `ours` may differ, because they describe parts that `trained` does not have."""
    keys = [key for part, options in PART_OPTIONS.items() if not getattr(trained, part) for key in (part, *options)]
    keys += ["memory_gate"] * (trained.memory_gate == "none")
    if ours.per_layer_size and not trained.per_layer_size:
        raise UserError("Per-layer embeddings cannot be grafted, since they change the model even with rows of zero.")
    if trained.attention == "standard" and ours.attention == "memory":
        _require_values_unchanged(ours)
        keys += ["attention", "memory_norm_eps", *MEMORY_OPTIONS]
    return keys


def _require_values_unchanged(arch: Architecture) -> None:
    if arch.value_source != "projection":
        raise UserError("A graft keeps the model's own values, X·Wv. Add --set model.value_source=projection")
    values, weight = torch.linspace(-1, 2, arch.head_dim)[None], torch.full([arch.mix_size], arch.mix.start or 0.0)
    if not torch.allclose(arch.mix.combine(values, torch.zeros_like(values), weight), values):
        raise UserError(
            f"model.memory_mix {arch.memory_mix!r} changes the values even with a memory of zero, so it cannot be "
            "grafted. Use add or scale."
        )


def grafted_roles(arch: Architecture, is_trained: Callable[[str], bool]) -> dict[str, Role]:
    """How the new weights start. One update would make a normalised row of zeros full-sized, so the scale is zero."""
    model = meta_model(arch)
    weights = [weight for weight in declared_weights(model) if not is_trained(weight.name)]
    starts = {weight.module: 0.0 if weight.role.is_table else weight.role.initial_value for weight in weights}
    for attention in (model.model.blocks[layer].attn for layer in arch.table_layers):
        if attention.m_norm in starts:
            starts |= {attention.m_norm: 0.0, attention.m_proj: None}
    return {name: dataclasses.replace(role, initial_value=starts[module]) for name, module, role in weights}


def backbone_names(arch: Architecture) -> set[str]:
    """The weights that the model would have without any table."""
    without = {"ngram_orders": (), "engram_layers": None, "per_layer_size": None}
    attention = "standard" if arch.attention == "memory" else arch.attention
    return set(tensor_shapes(dataclasses.replace(arch, attention=attention, **without)))  # type: ignore[arg-type]
