"""Gives the backbone its storage, one FSDP unit at a time, so that no rank ever holds all of it."""

import dataclasses
from collections.abc import Collection, Sequence

import torch
from torch import nn

from pretrain.model.decoder import BlockGroup, LanguageModel
from pretrain.model.spec.roles import OptimizerGroup
from pretrain.model.weights import DeclaredWeight
from pretrain.optim.backbone import Operand
from pretrain.optim.weights import Weight
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import MegatronLayers
from pretrain.parallel.sharding import Sharding, Slot


def shard_backbone(
    model: LanguageModel,
    declared: Sequence[DeclaredWeight],
    frozen: Collection[str],
    layers: MegatronLayers,
    sharding: Sharding,
    units: Sequence[range],
    groups: ProcessGroups,
    device: torch.device,
) -> tuple[list[Operand], list[BlockGroup]]:
    is_first_copy = groups.copies is None or groups.copies.rank() == 0
    weights: dict[Slot, list[Weight]] = {}
    for name, module, role in declared:
        slot = module, name.rpartition(".")[2]
        placement = layers.placement(*slot)
        placement = dataclasses.replace(placement, primary=placement.primary and is_first_copy)
        # A buffer becomes a frozen weight, and so is saved like one.
        weights[slot] = [Weight(name, getattr(*slot), role, placement, frozen=role.is_buffer or name in frozen)]
    for fused in layers.fused:
        fused.take_weights()
        weights[fused, "weight"] = [weights.pop((projection, "weight"))[0] for projection in fused.projections]

    def allocated(slots: list[Slot]) -> list[Slot]:
        for slot in slots:
            shapes = [weight.placement.local for weight in weights[slot]]
            # Zeros, because padding must stay finite.
            values = torch.zeros(sum(shape[0] for shape in shapes), *shapes[0][1:], device=device)
            if values.dim() > 2:  # FSDP pads the first axis to the number of ranks, and a stack may have few matrices
                values = values.flatten(0, -2)
            setattr(*slot, nn.Parameter(values, requires_grad=not all(weight.frozen for weight in weights[slot])))
        return slots

    def in_groups(*wanted: OptimizerGroup) -> list[Slot]:
        return [slot for slot, members in weights.items() if members[0].role.optimizer_group in wanted]

    matrices, block_groups = in_groups(OptimizerGroup.BLOCK_MATRIX), []
    for unit in units:
        blocks = [model.model.blocks[layer] for layer in unit]
        inside = {module for block in blocks for module in block.modules()}
        own = allocated([(module, name) for module, name in matrices if module in inside])
        spread = [slot for slot in own if layers.spreads_experts and weights[slot][0].role.is_expert]
        call = sharding.add_blocks(blocks, [slot for slot in own if slot not in spread], spread)
        block_groups.append(BlockGroup(unit, call))
    first, head = in_groups(OptimizerGroup.VECTOR, OptimizerGroup.INPUT_EMBEDDING), in_groups(OptimizerGroup.LM_HEAD)
    sharding.add_rest(allocated(first), allocated(head))
    return [Operand(getattr(*slot), members) for slot, members in weights.items()], block_groups
