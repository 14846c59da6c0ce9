"""The bytes that one rank sends in a step, calculated for ring collectives."""

from pretrain.analysis.counts import count_parameters, muon_parameters
from pretrain.analysis.table_reads import fetched_values, owned_values
from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig


def traffic_bytes(config: RunConfig, layout: Layout, on_gpu: bool) -> dict[str, int]:
    arch, size = config.model.architecture, config.train.bytes_per_value
    count, fetched = count_parameters(arch), {own: fetched_values(config, layout, own) for own in arch.table_sets}
    over_data, over_tensor, over_all = (1 - 1 / ranks for ranks in (layout.data, layout.tensor, layout.ranks))
    tokens, share = layout.accumulation * layout.micro_batch_size * config.data.seq_len, count.tables / layout.ranks
    touched = owned_values(config, layout, config.tokens_per_step)
    if config.parallel.table_exchange == "rows":
        tables, to_host = over_all * sum(fetched.values()) * (size + 4), 4 * touched
    else:
        joined = 4 * over_tensor * size * sum(values * own.row_slices(layout.tensor) for own, values in fetched.items())
        tables, to_host = over_data * count.tables / layout.tensor * (size + 4) + joined, 12 * share
    to_device = size * (touched if config.updates_touched_rows else share)
    # Sequence parallelism gathers each sublayer's input once more, which is half of an all-reduce.
    sums = arch.num_layers * ((6 if config.train.activation_checkpointing else 4) + config.parallel.sequence) + 1
    traffic = {
        "backbone": over_data * count.dense / layout.tensor * (size + 4),
        "tensor_parallel": 2 * over_tensor * sums * tokens * arch.hidden_size * size,
        "tables": tables,
        "muon": 2 * over_all * muon_parameters(config) / layout.ranks * size,
        "host_and_device": (to_host + to_device) * (on_gpu and config.parallel.offload_tables),
    }
    return {name: round(value) for name, value in traffic.items()}
