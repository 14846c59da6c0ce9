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
    # Shared experts are a third sublayer.
    layers = (
        config.model.num_layers + len(config.model.architecture.expert_layers) * bool(config.model.shared_experts) / 2
    )
    return layout.accumulation * round(layers * per_layer + 1) if layout.tensor > 1 else 0


def routing_waits(config: RunConfig, layout: Layout) -> int:
    """How often in a step the host waits to learn how many rows go to which rank."""
    passes = layout.accumulation * (1 + config.train.recomputes_blocks)
    return passes * len(config.model.architecture.expert_layers) * (layout.expert_ranks > 1)


def expert_exchanges(config: RunConfig, layout: Layout) -> int:
    """A step's all-to-alls: of the counts, and in each pass of the rows, their shares and the results."""
    passes = layout.accumulation * len(config.model.architecture.expert_layers) * (2 + config.train.recomputes_blocks)
    return (3 * passes + routing_waits(config, layout)) * (layout.expert > 1)


def _routed_bytes(config: RunConfig) -> int:
    """For a token and a pass."""
    arch = config.model.architecture
    for_a_choice = 2 * arch.hidden_size * config.train.bytes_per_value + 4
    return len(arch.expert_layers) * (arch.experts_per_token or 0) * for_a_choice


def context_swaps(config: RunConfig, layout: Layout) -> int:
    """A step's all-to-alls: before and after a mixer in each pass, and a linear one's gates and convolution."""
    swaps = sum(2 * block.mixer.attends + 4 * block.mixer.keeps_state for block in config.model.architecture.blocks)
    return layout.accumulation * swaps * (2 + config.train.recomputes_blocks) * (layout.context > 1)


def _swapped_values(config: RunConfig, layout: Layout) -> float:
    """For a token and a pass: queries, keys, values and the result."""
    total = 0.0
    mixers = (block.mixer for block in config.model.architecture.blocks)
    for mixer in (mixer for mixer in mixers if mixer.attends or mixer.keeps_state):
        kv_heads = math.lcm(max(mixer.num_kv_heads // layout.tensor, 1), layout.context)
        total += (mixer.num_heads / layout.tensor + kv_heads) * (mixer.score_size + mixer.head_dim)
    return total


def backbone_bytes(config: RunConfig, layout: Layout) -> tuple[float, float]:
    """Sent among the ranks that hold its shards, and among those that hold copies of one."""
    backbone, size = backbone_of(config, layout), config.train.bytes_per_value
    blocks = backbone.blocks * (1 - 1 / layout.shards) - backbone.experts * (layout.expert - 1) / layout.shards
    sent = backbone.ends * (size + 4) * (1 - 1 / layout.shards)
    sent += blocks * (backbone.gathers * size + backbone.reductions * 4)
    return sent, 2 * (1 - 1 / layout.copies) * 4 * backbone.owned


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
    routed = rank_tokens(config, layout) * _routed_bytes(config) * (2 + config.train.recomputes_blocks) / layout.tensor
    traffic = {
        "backbone": sum(backbone_bytes(config, layout)),
        "tensor_parallel": 2 * over_tensor * tensor_parallel_sums(config, layout) * summed,
        "context_parallel": (1 - 1 / layout.context) * swapped * size,
        "expert_parallel": (1 - 1 / layout.expert) * routed,
        "tables": tables,
        "muon": 2 * over_all * muon_parameters(config) / layout.ranks * size,
        "host_and_device": (to_host + to_device) * (on_gpu and config.parallel.offload_tables),
    }
    return {name: round(value) for name, value in traffic.items()}
