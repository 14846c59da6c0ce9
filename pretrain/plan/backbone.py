"""The backbone's parameters on one tensor rank, by how FSDP treats them."""

from typing import NamedTuple

from pretrain.config.layout import Layout, block_units
from pretrain.config.schema import RunConfig
from pretrain.model.spec.counts import count_parameters


class Backbone(NamedTuple):
    # The matrices of all blocks, of the largest unit of blocks, and the number of those.
    blocks: float
    unit: float
    units: int
    # Those of `blocks` that are experts, which fewer ranks shard. This rank has only its own.
    experts: float
    # What it has the master weights of.
    owned: float
    # These stay gathered for the whole step: the embedding with the vectors, and the head unless it is the same.
    first: float
    head: float
    # How often a step gathers and reduces each unit.
    gathers: int
    reductions: int

    @property
    def ends(self) -> float:
        return self.first + self.head


def backbone_of(config: RunConfig, layout: Layout) -> Backbone:
    arch, tensor = config.model.architecture, layout.tensor
    count, keeps_weights = count_parameters(arch), config.parallel.sharding == "optimizer"
    elsewhere = count.experts * (1 - 1 / layout.expert)
    largest_block = count.largest_block - elsewhere / max(len(arch.expert_layers), 1)
    return Backbone(
        blocks=(count.block_matrices - elsewhere) / tensor,
        unit=largest_block * max(map(len, block_units(config))) / tensor,
        units=len(block_units(config)),
        experts=count.experts / layout.expert_ranks,
        owned=((count.dense - count.vectors) / tensor + count.vectors) / layout.shards,
        first=count.head / tensor + count.vectors,
        head=count.embedding / tensor,
        gathers=1 if keeps_weights else 2 * layout.accumulation,
        reductions=1 if keeps_weights else layout.accumulation,
    )
