"""Gives a set of tables its state, exchange and update, as the config asks."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from pretrain.config.layout import shard_shifts
from pretrain.config.schema import RunConfig
from pretrain.model.decoder import Decoder
from pretrain.model.spec.tables import TableSet
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.optim.weights import Weight
from pretrain.parallel.device import Device, compute_dtype
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import MegatronLayers
from pretrain.tables.exchange import TableExchange
from pretrain.tables.host_shards import HostShards
from pretrain.tables.routing import own_shard
from pretrain.tables.row_exchange import RowExchange
from pretrain.tables.touched_update import TouchedUpdate
from pretrain.tables.update import TableUpdate
from pretrain.tables.zero3.dense_update import DenseUpdate
from pretrain.tables.zero3.engine import Engine
from pretrain.tables.zero3.whole_exchange import TableLookup, WholeExchange


class Tables(NamedTuple):
    """What trains one set of tables."""

    set: TableSet
    # Each table's `row_norm`, in the order of the state's weights.
    norms: Sequence[nn.Module | None]
    state: ShardedOptimizer
    exchange: TableExchange
    update: TableUpdate


def build_tables(
    decoder: Decoder,
    tables: TableSet,
    weights: Sequence[Weight],
    layers: MegatronLayers,
    config: RunConfig,
    groups: ProcessGroups,
    device: Device,
) -> Tables:
    by_rows = config.parallel.table_exchange == "rows"
    weights = _with_shifted_shards(weights, groups) if by_rows else weights
    norms = [decoder.blocks[layer].row_norm(tables.kind) for layer in tables.layers[: len(weights)]]

    def own_heads(rows: Tensor) -> Tensor:
        rows = rows.unflatten(-1, (-1, tables.head_dim))
        return layers.own_kv_heads(rows) if tables.split_by_head else rows

    def touched(state: ShardedOptimizer) -> TableUpdate:
        # The sets are updated at the same time, and together must leave a core to feed the GPU.
        threads = max(device.background_threads // len(decoder.arch.table_sets), 1)
        return TouchedUpdate(state, config.optimizer, compute_dtype(config), device, threads)

    if config.keeps_tables_on_host:
        shards = HostShards(weights, groups.data.rank(), groups.data.size(), config.has_rowwise_tables)
        update = touched(shards)
        return Tables(tables, norms, shards, RowExchange(tables, weights, update, groups, device), update)
    lookup = TableLookup([decoder.get_submodule(name) for name in tables.module_names], own_heads)
    engine = Engine(lookup, weights, config, groups, device)
    update = touched(engine) if config.updates_touched_rows else DenseUpdate(engine, device)
    exchange = (
        RowExchange(tables, weights, update, groups, device) if by_rows else WholeExchange(engine, update, device)
    )
    return Tables(tables, norms, engine, exchange, update)


def _with_shifted_shards(tables: Sequence[Weight], groups: ProcessGroups) -> list[Weight]:
    tensor, data, shifted = groups.tensor.size(), groups.data.size(), []
    for table, shift in zip(tables, shard_shifts(len(tables), tensor * data), strict=True):
        first_row = own_shard(dist.get_rank(), tensor, data, shift) // data * table.placement.local[0]
        placement = dataclasses.replace(table.placement, offset=(first_row, 0))
        shifted.append(table._replace(placement=placement, shard_shift=shift))
    return shifted
