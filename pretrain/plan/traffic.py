"""The bytes that one rank sends in a step, calculated for ring collectives."""

from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.model.spec.counts import count_parameters
from pretrain.plan.flops import muon_parameters
from pretrain.plan.table_reads import fetched_values, owned_values


def tensor_parallel_sums(config: RunConfig, layout: Layout) -> int:
    """A step's all-reduces. Sequence parallelism gathers each sublayer's input once more, which is half of one."""
    per_layer = (6 if config.train.activation_checkpointing else 4) + config.parallel.sequence
    return layout.accumulation * (config.model.num_layers * per_layer + 1) if layout.tensor > 1 else 0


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
    summed = layout.micro_batch_size * config.data.seq_len * arch.hidden_size * size
    traffic = {
        "backbone": over_data * count.dense / layout.tensor * (size + 4),
        "tensor_parallel": 2 * over_tensor * tensor_parallel_sums(config, layout) * summed,
        "tables": tables,
        "muon": 2 * over_all * muon_parameters(config) / layout.ranks * size,
        "host_and_device": (to_host + to_device) * (on_gpu and config.parallel.offload_tables),
    }
    return {name: round(value) for name, value in traffic.items()}
