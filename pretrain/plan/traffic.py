"""The bytes that one rank sends in a step, calculated for ring collectives."""

import math

from pretrain.config.layout import Layout, micro_batch_tokens
from pretrain.config.schema import RunConfig
from pretrain.model.spec.counts import count_parameters
from pretrain.plan.backbone import backbone_of
from pretrain.plan.flops import muon_parameters
from pretrain.plan.table_reads import fetched_values, owned_values, rank_tokens


def tensor_parallel_sums(config: RunConfig, layout: Layout) -> int:
    """A step's all-reduces. Sequence parallelism gathers each sublayer's input once more, which is half of one."""
    gathers_again = config.parallel.sequence and config.train.precision != "fp8"
    per_layer = (6 if config.train.recomputes_blocks else 4) + gathers_again
    return layout.accumulation * (config.model.num_layers * per_layer + 1) if layout.tensor > 1 else 0


def context_swaps(config: RunConfig, layout: Layout) -> int:
    """A step's all-to-alls: before and after attention, in each pass."""
    attending = sum(block.mixer.attends for block in config.model.architecture.blocks)
    return layout.accumulation * attending * 2 * (2 + config.train.recomputes_blocks) * (layout.context > 1)


def _swapped_values(config: RunConfig, layout: Layout) -> float:
    """For a token and a pass: queries, keys, values and the result."""
    total = 0.0
    for mixer in (block.mixer for block in config.model.architecture.blocks if block.mixer.attends):
        kv_heads = math.lcm(max(mixer.num_kv_heads // layout.tensor, 1), layout.context)
        total += (mixer.num_heads / layout.tensor + kv_heads) * (mixer.score_size + mixer.head_dim)
    return total


def backbone_bytes(config: RunConfig, layout: Layout) -> tuple[float, float]:
    """Sent among the ranks that hold its shards, and among those that hold copies of one."""
    backbone, size = backbone_of(config, layout), config.train.bytes_per_value
    moved = backbone.ends * (size + 4) + backbone.blocks * (backbone.gathers * size + backbone.reductions * 4)
    return (1 - 1 / layout.shards) * moved, 2 * (1 - 1 / layout.copies) * 4 * backbone.total / layout.shards


def traffic_bytes(config: RunConfig, layout: Layout, on_gpu: bool) -> dict[str, int]:
    arch, size = config.model.architecture, config.train.bytes_per_value
    count, fetched = (
        count_parameters(arch),
        {table_set: fetched_values(config, layout, table_set) for table_set in arch.table_sets},
    )
    over_data, over_tensor, over_all = (1 - 1 / ranks for ranks in (layout.data, layout.tensor, layout.ranks))
    share = count.tables / layout.ranks
    touched = owned_values(config, layout, config.tokens_per_step)
    if config.parallel.table_exchange == "rows":
        tables, to_host = over_all * sum(fetched.values()) * (size + 4), 4 * touched
    else:
        joined = (
            4
            * over_tensor
            * size
            * sum(values * table_set.row_slices(layout.tensor) for table_set, values in fetched.items())
        )
        tables, to_host = over_data * count.tables / layout.tensor * (size + 4) + joined, 12 * share
    to_device = size * (touched if config.updates_touched_rows else share)
    summed = micro_batch_tokens(config, layout) * arch.hidden_size * size
    swapped = rank_tokens(config, layout) * _swapped_values(config, layout) * (2 + config.train.recomputes_blocks)
    traffic = {
        "backbone": sum(backbone_bytes(config, layout)),
        "tensor_parallel": 2 * over_tensor * tensor_parallel_sums(config, layout) * summed,
        "context_parallel": (1 - 1 / layout.context) * swapped * size,
        "tables": tables,
        "muon": 2 * over_all * muon_parameters(config) / layout.ranks * size,
        "host_and_device": (to_host + to_device) * (on_gpu and config.parallel.offload_tables),
    }
    return {name: round(value) for name, value in traffic.items()}
