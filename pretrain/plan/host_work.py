"""What one rank's host does in a step: Python launches the kernels, and the loader routes rows.

The counts are fitted to `plan --trace`.
"""

import math

from pretrain.config.layout import WAVE_STARTS, Layout, block_units, micro_batch_tokens
from pretrain.config.schema import RunConfig
from pretrain.plan.backbone import backbone_of
from pretrain.plan.table_reads import distinct_rows, rank_tokens
from pretrain.plan.traffic import context_swaps, expert_exchanges, tensor_parallel_sums

# Launches for a layer's forward and backward pass.
COMPILED_LAYER, EAGER_LAYER = 42, 130
# For a layer's casts to FP8, and for its all-to-alls' copies.
FP8_LAYER, CONTEXT_LAYER = 26, 8
# What a compiled layer takes more with linear attention, with experts, and with experts on other ranks.
LINEAR_LAYER, EXPERT_LAYER, SPREAD_LAYER = 20, 80, 40
# For each time that FSDP gathers or reduces a unit.
FSDP_COLLECTIVE = 4
# For each chunk of the loss, and for the rest of a step.
LOSS_CHUNK, STEP = 40, 200
# For a layer's read of a table, for each wave of a table's rows, and for their gradient.
TABLE_READ, TABLE_WAVE, TABLE_GRADIENT = 3, 10, 28
# For each block of AttnRes and each later mix that reads it.
ATTNRES_SOURCE = 36
# In launches of compiled code, which checks its guards first: what Python takes for an eager one, and for an
# all-reduce with the graphs that it cuts apart.
EAGER_LAUNCH, TENSOR_PARALLEL_SUM = 0.5, 10
# The same for an all-to-all of experts' rows.
EXPERT_EXCHANGE = 3
# In the same launches: FSDP's Python around a unit's two passes, or around one of its collectives.
FSDP_HOOKS = 12
# In reads of a hashed table, which are hashed and sorted: what the loader takes for a token, or a token table's row.
UNHASHED_READ = 0.3


def launches(config: RunConfig, layout: Layout) -> int:
    arch, train = config.model.architecture, config.train
    layer: float = COMPILED_LAYER if train.compile else EAGER_LAYER
    layer += FP8_LAYER * (train.precision == "fp8") + CONTEXT_LAYER * (layout.context > 1)
    routing = EXPERT_LAYER + SPREAD_LAYER * (layout.expert_ranks > 1)
    layer += (LINEAR_LAYER * len(arch.state_layers) + routing * len(arch.expert_layers)) / arch.num_layers
    layer *= 1.3 if train.recomputes_blocks else 1
    sublayers = 2 * arch.num_layers
    sources = sublayers**2 / (2 * arch.attnres_block_size) if arch.residual == "attnres" else 0
    chunks = math.ceil(micro_batch_tokens(config, layout) / train.loss_chunk_tokens)
    reads = sum(len(tables.layers) for tables in arch.table_sets)
    micro_batch = arch.num_layers * layer + sources * ATTNRES_SOURCE + chunks * LOSS_CHUNK + reads * TABLE_READ
    waves = sum(start < layout.accumulation for start in WAVE_STARTS)
    tables = sum(len(tables.module_names) for tables in arch.table_sets)
    once = STEP + tables * (waves * TABLE_WAVE + TABLE_GRADIENT) + _fsdp_collectives(config, layout) * FSDP_COLLECTIVE
    return round(once + layout.accumulation * micro_batch)


def _fsdp_collectives(config: RunConfig, layout: Layout) -> int:
    backbone = backbone_of(config, layout)
    return backbone.units * (backbone.gathers + backbone.reductions)


def python_work(config: RunConfig, layout: Layout) -> float:
    """In units of `Speeds.launch_microseconds`."""
    mostly_eager = not config.train.compile or config.model.residual == "attnres"
    work = launches(config, layout) * (EAGER_LAUNCH if mostly_eager else 1)
    work += TENSOR_PARALLEL_SUM * (tensor_parallel_sums(config, layout) + context_swaps(config, layout))
    work += EXPERT_EXCHANGE * expert_exchanges(config, layout)
    return work + FSDP_HOOKS * (len(block_units(config)) * layout.accumulation + _fsdp_collectives(config, layout))


def loader_work(config: RunConfig, layout: Layout) -> float:
    """In units of `Speeds.loader_nanoseconds`."""
    tokens = rank_tokens(config, layout)
    work = UNHASHED_READ * tokens
    for tables in config.model.architecture.table_sets:
        if tables.is_hashed:
            work += tokens * len(tables.index.read_orders)
        if len(tables.module_names) > 1 or not tables.is_hashed:
            work += UNHASHED_READ * distinct_rows(config, tables, tokens) * len(tables.module_names)
    return work
