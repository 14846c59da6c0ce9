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
    # These stay gathered for the whole step: the embedding with the vectors, and the head unless it is the same.
    first: float
    head: float
    # How often a step gathers and reduces each unit.
    gathers: int
    reductions: int

    @property
    def ends(self) -> float:
        return self.first + self.head

    @property
    def total(self) -> float:
        return self.blocks + self.ends


def backbone_of(config: RunConfig, layout: Layout) -> Backbone:
    arch, tensor = config.model.architecture, layout.tensor
    count, keeps_weights = count_parameters(arch), config.parallel.sharding == "optimizer"
    return Backbone(
        blocks=count.block_matrices / tensor,
        unit=count.largest_block * max(map(len, block_units(config))) / tensor,
        units=len(block_units(config)),
        first=count.head / tensor + count.vectors,
        head=count.embedding / tensor,
        gathers=1 if keeps_weights else 2 * layout.accumulation,
        reductions=1 if keeps_weights else layout.accumulation,
    )
