"""`train.graft`: tables that are added to a trained model. Their memory starts at zero, which must change nothing."""

import dataclasses
from collections.abc import Callable

import torch

from pretrain.model.decoder import meta_model, tensor_shapes
from pretrain.model.mixers.memory_reader import MemoryMix, MemoryReader
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.roles import Role
from pretrain.model.weights import declared_weights


def why_not_grafted(trained: Architecture, ours: Architecture) -> str | None:
    if len(trained.blocks) != len(ours.blocks):
        return "it has another number of layers"
    for before, block in zip(trained.blocks, ours.blocks, strict=True):
        if block.residual != before.residual or before.parts.keys() - block.parts.keys():
            return "the trained model's blocks have other parts"
        for name, part in block.parts.items():
            if reason := part.why_not_grafted(before.parts.get(name)):
                return reason
    for layer in set(ours.table_layers) - set(trained.table_layers):
        mixer = ours.blocks[layer].mixer
        with torch.device("cpu"):
            mix = MemoryMix(ours.memory_mix, mixer.weights.get("m_mix"))
            values = torch.linspace(-1, 2, mixer.head_dim)[None]
        if not torch.allclose(mix(values, torch.zeros_like(values)), values):
            return (
                f"model.memory_mix {ours.memory_mix!r} changes the values even with a memory of zero. Use add or scale"
            )
    return None


def grafted_roles(arch: Architecture, is_trained: Callable[[str], bool]) -> dict[str, Role]:
    """How the new weights start. One update would make a normalised row of zeros full-sized, so the scale is zero."""
    model = meta_model(arch)
    weights = [weight for weight in declared_weights(model) if not is_trained(weight.name)]
    starts = {weight.module: 0.0 if weight.role.is_table else weight.role.initial_value for weight in weights}
    for attention in model.modules():
        if isinstance(attention, MemoryReader) and attention.memory_target and attention.m_norm in starts:
            starts |= {attention.m_norm: 0.0, attention.m_proj: None}
    return {name: dataclasses.replace(role, initial_value=starts[module]) for name, module, role in weights}


def backbone_names(arch: Architecture) -> set[str]:
    """The weights that the model would have without any table."""
    backbone = set(tensor_shapes(arch))
    backbone -= {f"model.{name}.weight" for tables in arch.table_sets for name in tables.module_names}
    for layer, block in enumerate(arch.blocks):
        for name, part in block.parts.items():
            kept = bare.weights if (bare := part.without_tables()) else {}
            backbone -= {f"model.layers.{layer}.{name}.{own}.weight" for own in part.weights if own not in kept}
    return backbone
