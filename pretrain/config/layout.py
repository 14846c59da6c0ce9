"""How a run's work is divided between ranks."""

import math
from dataclasses import dataclass

from pretrain.common.errors import UserError
from pretrain.config.fp8 import ALIGNMENT, why_not_fp8
from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.block import BlockSpec
from pretrain.model.spec.tables import TableSet

# The tables travel in this many groups of consecutive layers. More would shorten the waits at both ends of a step, at
# the cost of more collectives.
TABLE_GROUPS = 4
# In parameters. The rows of a smaller group would take less time to send than their collective takes to start.
SMALLEST_TABLE_GROUP = 2**23
# Table rows are fetched in waves, which begin at these micro-batches. A wave has the rows that are first read between
# its beginning and the next wave's. Later micro-batches bring fewer new rows, so later waves span more of them.
WAVE_STARTS = (0, 1, 2, 4)
# Weights that stay gathered travel in this many units of blocks. Each costs Python about a millisecond.
BLOCK_UNITS = 6
GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Layout:
    tensor: int
    # The ranks that have the same share of the weights, and other tokens.
    data: int
    micro_batch_size: int
    accumulation: int
    # How many of those share each sequence, and how many copies of the backbone's shards they hold between them.
    context: int = 1
    copies: int = 1
    # How many of the shards' ranks share each layer's experts.
    expert: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.data

    @property
    def batch_shares(self) -> int:
        return self.data // self.context

    @property
    def shards(self) -> int:
        return self.data // self.copies

    @property
    def expert_ranks(self) -> int:
        """Tensor ranks hold different experts too."""
        return self.tensor * self.expert

    @property
    def split(self) -> str:
        context = f" × CP{self.context}" if self.context > 1 else ""
        return f"TP{self.tensor}{context} × DP{self.batch_shares}" + (f", EP{self.expert}" if self.expert > 1 else "")

    def __str__(self) -> str:
        return f"{self.split}, micro-batch size {self.micro_batch_size}, gradient accumulation {self.accumulation}"


def snapshot_bytes(state_bytes: float) -> float:
    """The most that a set of host tables puts aside of its old rows, while a save reads it."""
    return min(max(state_bytes / 8, 2**28), 2 * state_bytes)


def table_groups(tables: TableSet) -> int:
    return max(min(TABLE_GROUPS, len(tables.module_names), tables.parameters // SMALLEST_TABLE_GROUP), 1)


def block_units(config: RunConfig) -> list[range]:
    """The layers that FSDP gathers and reduces together."""
    layers = config.model.num_layers
    units = min(layers, BLOCK_UNITS) if config.parallel.sharding == "optimizer" else layers
    return [range(layers * unit // units, layers * (unit + 1) // units) for unit in range(units)]


def is_one_graph(config: RunConfig, block: BlockSpec) -> bool:
    """Whether it can be compiled whole, and not only by its parts. AttnRes would give each block a graph of its own."""
    if config.parallel.tensor > 1 or config.model.residual != "sum" or block.mixer.keeps_state:
        return False
    return not block.feed_forward.experts or (config.parallel.expert == 1 and config.train.dtype == "bf16")


def shard_shifts(tables: int, ranks: int) -> list[int]:
    """Gives each table's first shard to a different rank. It holds the frequent low IDs, which every rank asks for.

    Steps of the golden ratio keep the shifts far apart within any group of consecutive tables too.
    """
    in_turn = sorted(range(tables), key=lambda table: table * GOLDEN_RATIO % 1)
    return [in_turn.index(table) * ranks // tables for table in range(tables)]


def tensor_sizes(arch: Architecture) -> list[int]:
    return [size for size in range(1, arch.num_heads + 1) if arch.why_not_tensor_size(size) is None]


def expert_sizes(arch: Architecture, tensor: int, shards: int) -> list[int]:
    most = math.gcd((arch.num_experts or tensor) // tensor, shards)
    return [size for size in range(1, most + 1) if most % size == 0]


def layout_for(config: RunConfig, ranks: int, ranks_per_node: int | None = None) -> Layout:
    """Of the first phase, though all are checked. By default all ranks are on one node."""
    return phase_layouts(config, ranks, ranks_per_node)[1]


def phase_layouts(config: RunConfig, ranks: int, ranks_per_node: int | None = None) -> dict[int, Layout]:
    """They differ only in their micro-batches."""
    layouts = {}
    for number, phase in config.by_phase.items():
        try:
            layouts[number] = _layout(phase, ranks, ranks_per_node)
        except UserError as error:
            raise error if number == 1 else UserError(f"In phase {number} (data.phases): {error}") from None
    return layouts


def _layout(config: RunConfig, ranks: int, ranks_per_node: int | None) -> Layout:
    arch, tensor, context = config.model.architecture, config.parallel.tensor, config.parallel.context
    if reason := arch.why_not_tensor_size(tensor):
        raise UserError(f"parallel.tensor {tensor} {reason}. Set it to {_listed(tensor_sizes(arch))}.")
    if ranks % tensor:
        fitting = [size for size in tensor_sizes(arch) if ranks % size == 0]
        raise UserError(
            f"parallel.tensor {tensor} does not divide the number of ranks, {ranks}. Start a multiple of {tensor} "
            f"ranks, or set parallel.tensor to {_listed(fitting)}."
        )
    if reason := why_not_context_size(config, context, ranks):
        fitting = [size for size in range(1, ranks + 1) if why_not_context_size(config, size, ranks) is None]
        raise UserError(f"parallel.context {context} {reason}. Set it to {_listed(fitting)}.")
    if config.parallel.sequence and config.data.seq_len // context % tensor:
        length = f"data.seq_len {config.data.seq_len}" + (f" over parallel.context {context}" if context > 1 else "")
        raise UserError(
            f"parallel.sequence splits each sequence between the tensor-parallel ranks, but parallel.tensor {tensor} "
            f"does not divide {length}. Change one, or set parallel.sequence to false."
        )
    data = ranks // tensor
    share = math.ceil(config.train.global_batch_size / (data // context))
    accumulation = math.ceil(share / config.train.micro_batch_size)
    copies = _nodes(ranks, min(ranks_per_node or ranks, ranks), tensor) if config.parallel.sharding == "hybrid" else 1
    expert, fitting = config.parallel.expert, expert_sizes(arch, tensor, data // copies)
    if expert not in fitting:
        raise UserError(
            f"parallel.expert {expert} must divide the {data // copies} ranks that share the weights, and the "
            f"{(arch.num_experts or 0) // tensor} experts that each tensor rank has. Set it to {_listed(fitting)}."
        )
    # Of the sizes that need equally many micro-batches, the smallest wastes the least on padding sequences.
    layout = Layout(tensor, data, math.ceil(share / accumulation), accumulation, context, copies, expert)
    if config.train.precision == "fp8":
        tokens = micro_batch_tokens(config, layout) // (tensor if config.parallel.sequence else 1)
        if reason := why_not_fp8(arch, tensor, tokens):
            raise UserError(
                f"train.precision 'fp8' needs sizes that {ALIGNMENT} divides, but {reason}. Set it to bf16."
            )
    return layout


def micro_batch_tokens(config: RunConfig, layout: Layout) -> int:
    """Of one rank."""
    return layout.micro_batch_size * config.data.seq_len // layout.context


def why_not_context_size(config: RunConfig, size: int, ranks: int) -> str | None:
    arch, tensor, length = config.model.architecture, config.parallel.tensor, config.data.seq_len
    if ranks // tensor % size:
        return f"does not divide the {ranks // tensor} ranks that parallel.tensor {tensor} leaves of {ranks}"
    if length % size:
        return f"does not divide data.seq_len {length}"
    if size > 1 and length // size < arch.reach:
        return f"leaves a rank fewer tokens than the {arch.reach} that a layer reads back"
    return arch.why_not_context_size(size, tensor)


def _nodes(ranks: int, ranks_per_node: int, tensor: int) -> int:
    if ranks % ranks_per_node or ranks_per_node % tensor:
        raise UserError(
            "parallel.sharding 'hybrid' needs nodes with equally many ranks, and parallel.tensor must divide that "
            "number. Set it to 'full'."
        )
    return ranks // ranks_per_node


def _listed(values: list[int]) -> str:
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last
