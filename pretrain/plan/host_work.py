"""What one rank's host does in a step: Python launches the kernels, and the loader routes rows.

The counts are fitted to `plan --trace`.
"""

import math

from pretrain.config.layout import WAVE_STARTS, Layout
from pretrain.config.schema import RunConfig
from pretrain.plan.table_reads import distinct_rows, rank_tokens
from pretrain.plan.traffic import tensor_parallel_sums

# Launches for a layer's forward and backward pass.
COMPILED_LAYER, EAGER_LAYER = 42, 130
# For each chunk of the loss, and for the rest of a step.
LOSS_CHUNK, STEP = 40, 200
# For a layer's read of a table, for each wave of a table's rows, and for their gradient.
TABLE_READ, TABLE_WAVE, TABLE_GRADIENT = 3, 10, 28
# For each block of AttnRes and each later mix that reads it.
ATTNRES_SOURCE = 36
# In launches of compiled code, which checks its guards first: what Python takes for an eager one, and for an
# all-reduce with the graphs that it cuts apart.
EAGER_LAUNCH, TENSOR_PARALLEL_SUM = 0.5, 10
# In reads of a hashed table, which are hashed and sorted: what the loader takes for a token, or a token table's row.
UNHASHED_READ = 0.3


def launches(config: RunConfig, layout: Layout) -> int:
    arch, train = config.model.architecture, config.train
    layer = (COMPILED_LAYER if train.compile else EAGER_LAYER) * (1.3 if train.activation_checkpointing else 1)
    sublayers = 2 * arch.num_layers
    sources = sublayers**2 / (2 * arch.attnres_block_size) if arch.residual == "attnres" else 0
    chunks = math.ceil(layout.micro_batch_size * config.data.seq_len / train.loss_chunk_tokens)
    reads = sum(len(tables.layers) for tables in arch.table_sets)
    micro_batch = arch.num_layers * layer + sources * ATTNRES_SOURCE + chunks * LOSS_CHUNK + reads * TABLE_READ
    waves = sum(start < layout.accumulation for start in WAVE_STARTS)
    tables = sum(len(tables.module_names) for tables in arch.table_sets)
    return round(STEP + layout.accumulation * micro_batch + tables * (waves * TABLE_WAVE + TABLE_GRADIENT))


def python_work(config: RunConfig, layout: Layout) -> float:
    """In units of `Speeds.launch_microseconds`."""
    mostly_eager = not config.train.compile or config.model.residual == "attnres"
    work = launches(config, layout) * (EAGER_LAUNCH if mostly_eager else 1)
    return work + TENSOR_PARALLEL_SUM * tensor_parallel_sums(config, layout)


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
