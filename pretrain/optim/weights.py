"""A weight as one rank trains it."""

from typing import NamedTuple

from torch import nn

from pretrain.model.spec.roles import Role
from pretrain.parallel.layers import Placement


class Weight(NamedTuple):
    name: str
    parameter: nn.Parameter
    role: Role
    placement: Placement
    # Data-parallel rank r holds ZeRO shard number (r + shard_shift) modulo the number of those ranks.
    shard_shift: int = 0
    # It is never updated, and has no optimizer state.
    frozen: bool = False
