"""The size of a run on a cluster, all of it calculated."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.analysis import memory
from pretrain.analysis.counts import count_parameters
from pretrain.analysis.flops import flops_per_token
from pretrain.analysis.hardware import GPUS
from pretrain.config.layout import Layout, layout_for
from pretrain.config.schema import RunConfig
from pretrain.data.corpus import MissingData, open_corpus


class Cluster(NamedTuple):
    gpus: int
    # A name in GPUS, or "cpu".
    kind: str
    gpus_per_node: int
    host_gib: float
    mfu: float


def make_plan(config: RunConfig, cluster: Cluster) -> dict[str, Any]:
    layout, count = layout_for(config, cluster.gpus), count_parameters(config.model.architecture)
    gpu, tokens = GPUS.get(cluster.kind), config.total_steps * config.tokens_per_step
    device_bytes = int(gpu.memory_gib * memory.GIB) if gpu else None
    machine = memory.Machine(device_bytes, int(cluster.host_gib * memory.GIB), cluster.gpus_per_node)
    need, advice = (
        memory.estimate_memory(config, layout, gpu is not None),
        memory.memory_advice(config, layout, machine),
    )
    speed = gpu.tflops * 1e12 * cluster.gpus * cluster.mfu / flops_per_token(config) if gpu else None
    return {
        "format_version": 1,
        "cluster": cluster._asdict() | {"nodes": math.ceil(cluster.gpus / cluster.gpus_per_node)},
        "layout": vars(layout),
        "parameters": {"total": count.total, "dense": count.dense, "tables": count.tables},
        "steps": config.total_steps,
        "tokens": tokens,
        "passes": _passes(config, tokens),
        "flops_per_token": flops_per_token(config),
        "memory": {
            "device_bytes_per_rank": sum(need.device.values()),
            "host_bytes_per_rank": sum(need.host.values()),
            "device_bytes_per_node": sum(need.device.values()) * cluster.gpus_per_node,
            "host_bytes_per_node": sum(need.host.values()) * cluster.gpus_per_node,
            "device": need.device,
            "host": need.host,
        },
        "distinct_ids_per_rank": memory.step_rows(config, layout),
        "traffic_bytes_per_rank": _traffic(config, layout, gpu is not None),
        "checkpoint_bytes": 12 * count.total,
        "tokens_per_second": speed,
        "hours": tokens / speed / 3600 if speed else None,
        "fits": advice is None,
        "advice": advice,
    }


def _passes(config: RunConfig, tokens: int) -> dict[str, float | None]:
    """None for data that is not prepared yet."""
    total, passes = sum(share.weight for share in config.data.shares), dict[str, float | None]()
    for share in config.data.shares:
        try:
            size = len(open_corpus(Path(share.path).expanduser(), config.data.validation_fraction).train)
        except MissingData:
            size = 0
        passes[share.path] = tokens * share.weight / total / size if size else None
    return passes


def _traffic(config: RunConfig, layout: Layout, on_gpu: bool) -> dict[str, int]:
    """What one rank sends in a step, with ring collectives."""
    arch, size = config.model.architecture, 2 if config.train.precision == "bf16" else 4
    count, rows, width = count_parameters(arch), memory.step_rows(config, layout), memory.table_width(config, layout)
    over_data, over_tensor, over_all = (1 - 1 / ranks for ranks in (layout.data, layout.tensor, layout.ranks))
    tokens, share = layout.accumulation * layout.micro_batch_size * config.data.seq_len, count.tables / layout.ranks
    if config.parallel.table_exchange == "rows":
        tables = over_all * rows * width * (size + 4)
        to_host = 4 * share * memory.distinct_ids(config, config.tokens_per_step) / arch.vocab_size
    else:
        joined = 4 * over_tensor * rows * count.tables / arch.vocab_size * size
        tables, to_host = over_data * count.tables / layout.tensor * (size + 4) + joined, 12 * share
    sublayer_sums = arch.num_layers * (6 if config.train.activation_checkpointing else 4) + 1
    traffic = {
        "backbone": over_data * count.dense / layout.tensor * (size + 4),
        "tensor_parallel": 2 * over_tensor * sublayer_sums * tokens * arch.hidden_size * size,
        "tables": tables,
        "host_and_device": (to_host + size * share) * (on_gpu and config.parallel.offload_tables),
    }
    return {name: round(value) for name, value in traffic.items()}
