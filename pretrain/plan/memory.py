"""How much memory a run needs, calculated from its config. docs/results.md compares it with measured peaks."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pretrain.checkpoint.blocks import BLOCK
from pretrain.config.layout import Layout, is_one_graph, micro_batch_tokens, snapshot_bytes
from pretrain.config.schema import RunConfig
from pretrain.model.spec.block import BlockSpec
from pretrain.model.spec.counts import count_parameters
from pretrain.model.spec.part import Computing, Form
from pretrain.model.spec.tables import TableSet
from pretrain.plan.backbone import backbone_of
from pretrain.plan.flops import muon_parameters
from pretrain.plan.masks import mask_bytes
from pretrain.plan.table_reads import fetched_values, owned_values, step_rows

GIB = 2**30
# Python, torch, DeepSpeed and Megatron once imported, and torch.compile on top: fitted to small CPU runs.
PROCESS_BYTES = 0.45 * GIB
COMPILER_BYTES = 0.05 * GIB
# The CUDA context and NCCL's buffers, on each side. An allowance: not measured.
CUDA_BYTES = 3 * GIB
# The touched update's own, for each row: the step of its last update, and the address of its pending gradient.
ROW_BYTES = 12


class Machine(NamedTuple):
    # None where the ranks compute on the CPU.
    device_bytes: int | None
    host_bytes: int
    ranks_on_host: int


class MemoryEstimate(NamedTuple):
    """One rank's peak, in bytes by purpose."""

    device: dict[str, int]
    host: dict[str, int]


def table_state_bytes(config: RunConfig, sets: Sequence[TableSet] | None = None) -> float:
    """The weights and moments, by default of all tables."""
    sets = sets or config.model.architecture.table_sets
    return sum(tables.parameters * (4 + 4 / tables.width if config.has_rowwise_tables else 12) for tables in sets)


def estimate_memory(config: RunConfig, layout: Layout, on_gpu: bool) -> MemoryEstimate:
    count, size = count_parameters(config.model.architecture), config.train.bytes_per_value
    backbone, whole = backbone_of(config, layout), config.parallel.table_exchange == "whole"
    dense_share, table_share = backbone.owned, count.tables / layout.ranks
    rows, muon_share = step_rows(config, layout), muon_parameters(config) / layout.tensor / layout.shards
    sets, stays_on_host = config.model.architecture.table_sets, config.keeps_tables_on_host
    # The rows and their fp32 gradient. Rows that are normalised one by one are also kept as they arrived.
    buffers = sum(
        fetched_values(config, layout, table_set) * ((1 if table_set.is_hashed else 2) * size + 4) for table_set in sets
    )
    # Master weights, two moments and a gradient; DeepSpeed's own exchange stages the gradient in another buffer.
    table_states = table_share * (20 if whole and config.parallel.offload_tables else 16)
    touched, gradients_and_reads = config.updates_touched_rows, 0.0
    if touched:
        # It keeps no gradient but that of the touched rows, and no copy of the tables on the device.
        table_states = (
            table_state_bytes(config) / layout.ranks
            + ROW_BYTES * sum(table_set.parameters / table_set.width for table_set in sets) / layout.ranks
        )
        gradients_and_reads = owned_values(config, layout, config.tokens_per_step) * (4 + size)
    device = {
        "backbone weights and gradients": _weights_and_gradients(config, layout),
        # Master weights and two moments.
        "backbone optimizer": 12 * dense_share - 4 * muon_share,
        "table shards": table_share * size * (not touched),
        "gathered tables": count.tables / layout.tensor * size * whole,
        "row buffers": buffers + rows * config.model.hidden_size * (size + 4),
        "activations": _activations(config, layout, size),
        "attention masks": mask_bytes(config, layout, on_gpu),
        "table optimizer": 0 if config.parallel.offload_tables else table_states,
    }
    # Muon's updates, the whole matrices, and what is sent and received. The activations are gone by then.
    device["Muon's matrices"] = max(4 * muon_share * size - device["activations"] * on_gpu, 0)
    if touched and not stays_on_host:
        # ZeRO-3 shards the tables on the device, one after another, before their copies there are freed.
        at_start = (table_share + max(math.prod(table_set.shape) for table_set in sets) / layout.tensor) * size
        device["tables at start-up"] = max(at_start - device["activations"] - device["row buffers"], 0) * on_gpu
    host = {
        "table optimizer": table_states if config.parallel.offload_tables else 0,
        "rows in transit": gradients_and_reads,
        # torch rounds each pinned buffer up to a power of two. This is the worst case.
        "pinned rounding": (gradients_and_reads or table_states / 2) * (on_gpu and config.parallel.offload_tables),
        "checkpoint copy": 12 * (dense_share + table_share * (not stays_on_host)) - 4 * muon_share,
        "rows changed while saving": sum(
            snapshot_bytes(table_state_bytes(config, [own]) / layout.ranks) for own in sets
        )
        * stays_on_host,
        # torch's writer keeps the last block of each tensor until its file is complete.
        "blocks being saved": (4 if config.has_rowwise_tables else 12)
        * min(BLOCK * sum(len(table_set.module_names) for table_set in sets), table_share)
        * stays_on_host,
        "libraries": PROCESS_BYTES + COMPILER_BYTES * config.train.compile + CUDA_BYTES * on_gpu,
    }
    if on_gpu:
        return MemoryEstimate(_whole_bytes(device | {"libraries": CUDA_BYTES}), _whole_bytes(host))
    return MemoryEstimate({}, _whole_bytes({name: device.get(name, 0) + host.get(name, 0) for name in device | host}))


def _weights_and_gradients(config: RunConfig, layout: Layout) -> float:
    backbone, size = backbone_of(config, layout), config.train.bytes_per_value
    # The head's gradient is copied to be reduced. A unit's gradient is too, while the last one's copy still travels.
    ends = backbone.ends * (size + 4) + 4 * backbone.head
    if config.parallel.sharding != "optimizer":
        return ends + backbone.unit * (4 * size + 8) + 4 * backbone.owned
    # Here that happens only in the last backward pass, which also frees the weights.
    return ends + backbone.unit * size + backbone.blocks * (size + 4 * (layout.accumulation > 1 or layout.shards == 1))


def _activations(config: RunConfig, layout: Layout, size: int) -> float:
    arch, train, tokens = config.model.architecture, config.train, micro_batch_tokens(config, layout)
    stream = arch.hidden_size / (layout.tensor if config.parallel.sequence else 1)
    # A compiled FP8 product does not keep its input in bf16 either.
    is_selective = train.recomputes_selectively or (train.precision == "fp8" and train.compile)

    def of_block(block: BlockSpec) -> float:
        is_fused = train.compile and is_one_graph(config, block)
        computing = Computing(size, layout.tensor, stream, train.compile, is_fused, is_selective)
        return block.activation_bytes(computing) + _fp8_inputs(config, layout, block)

    blocks = list(map(functools.cache(of_block), arch.blocks))
    kept = len(blocks) * stream * size if train.recomputes_blocks else sum(blocks)
    if block_size := arch.blocks[0].residual.attnres_block_size:
        kept += 2 * len(blocks) / block_size * stream * size
    logits = min(tokens, train.loss_chunk_tokens) * arch.vocab_size / layout.tensor
    # One block more, for the gradients that pass through it or for its recomputation.
    return tokens * (kept + max(blocks)) + logits * (2 * size if train.compile else 12 + size)


def _fp8_inputs(config: RunConfig, layout: Layout, block: BlockSpec) -> float:
    """Under tensor parallelism a product keeps its input of all tokens: in FP8, or uncompiled as it was gathered."""
    if config.train.precision != "fp8" or layout.tensor == 1:
        return 0
    streams = 2 * config.model.hidden_size
    if not config.train.compile:
        return streams * config.train.bytes_per_value * config.parallel.sequence
    return streams + sum(weight.shape[1] for weight in block.weights if weight.form is Form.ROW) / layout.tensor


def _whole_bytes(parts: dict[str, float]) -> dict[str, int]:
    return {name: math.ceil(size) for name, size in parts.items() if size}


def overflow(config: RunConfig, layout: Layout, machine: Machine) -> str | None:
    """What the run needs beyond what the machine has, or None if it fits."""
    device, host = (sum(parts.values()) for parts in estimate_memory(config, layout, machine.device_bytes is not None))
    if machine.device_bytes is not None and device > machine.device_bytes:
        return f"about {device / GIB:.1f} GiB per GPU, but each has {machine.device_bytes / GIB:.1f} GiB"
    if (total := host * machine.ranks_on_host) > machine.host_bytes:
        return f"about {total / GIB:.1f} GiB of host memory per node, but each has {machine.host_bytes / GIB:.1f} GiB"
    return None
