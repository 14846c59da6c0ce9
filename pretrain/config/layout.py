"""How a run's work is divided between ranks."""

import math
from dataclasses import dataclass

from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.tables import TableSet

# The backbone's matrices travel in this many buckets, and the tables in this many groups of consecutive layers. More
# would shorten the waits at both ends of a step, at the cost of more collectives.
MATRIX_BUCKETS, TABLE_GROUPS = 7, 4
# In parameters. The rows of a smaller group would take less time to send than their collective takes to start.
SMALLEST_TABLE_GROUP = 2**23
# Table rows are fetched in waves, which begin at these micro-batches. A wave has the rows that are first read between
# its beginning and the next wave's. Later micro-batches bring fewer new rows, so later waves span more of them.
WAVE_STARTS = (0, 1, 2, 4)
GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Layout:
    tensor: int
    data: int
    micro_batch_size: int
    accumulation: int

    @property
    def ranks(self) -> int:
        return self.tensor * self.data

    def __str__(self) -> str:
        return (
            f"TP{self.tensor} × DP{self.data}, micro-batch size {self.micro_batch_size}, gradient accumulation "
            f"{self.accumulation}"
        )


def table_groups(tables: TableSet) -> int:
    return max(min(TABLE_GROUPS, len(tables.module_names), tables.parameters // SMALLEST_TABLE_GROUP), 1)


def shard_shifts(tables: int, ranks: int) -> list[int]:
    """Gives each table's first shard to a different rank. It holds the frequent low IDs, which every rank asks for.

    Steps of the golden ratio keep the shifts far apart within any group of consecutive tables too.
    """
    in_turn = sorted(range(tables), key=lambda table: table * GOLDEN_RATIO % 1)
    return [in_turn.index(table) * ranks // tables for table in range(tables)]


def tensor_sizes(arch: Architecture) -> list[int]:
    return [size for size in range(1, arch.num_heads + 1) if arch.why_not_tensor_size(size) is None]


def layout_for(config: RunConfig, ranks: int) -> Layout:
    arch, tensor = config.model.architecture, config.parallel.tensor
    if reason := arch.why_not_tensor_size(tensor):
        raise UserError(f"parallel.tensor {tensor} {reason}. Set it to {_listed(tensor_sizes(arch))}.")
    if ranks % tensor:
        fitting = [size for size in tensor_sizes(arch) if ranks % size == 0]
        raise UserError(
            f"parallel.tensor {tensor} does not divide the number of ranks, {ranks}. Start a multiple of {tensor} "
            f"ranks, or set parallel.tensor to {_listed(fitting)}."
        )
    if config.parallel.sequence and config.data.seq_len % tensor:
        raise UserError(
            f"parallel.sequence splits each sequence between the tensor-parallel ranks, but parallel.tensor {tensor} "
            f"does not divide data.seq_len {config.data.seq_len}. Change one, or set parallel.sequence to false."
        )
    data = ranks // tensor
    share = math.ceil(config.train.global_batch_size / data)
    accumulation = math.ceil(share / config.train.micro_batch_size)
    # Of the sizes that need equally many micro-batches, the smallest wastes the least on padding sequences.
    return Layout(tensor, data, math.ceil(share / accumulation), accumulation)


def _listed(values: list[int]) -> str:
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last
