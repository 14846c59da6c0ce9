"""Gives the tables their engine, exchange and update, as the config asks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from pretrain.config.schema import RunConfig
from pretrain.model.decoder import Decoder
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import MegatronLayers
from pretrain.train.optim.engine import Engine
from pretrain.train.optim.weights import Weight
from pretrain.train.preflight import compute_dtype
from pretrain.train.tables.dense_update import DenseUpdate
from pretrain.train.tables.exchange import TableExchange
from pretrain.train.tables.routing import own_shard, shard_shifts
from pretrain.train.tables.row_exchange import RowExchange
from pretrain.train.tables.touched_update import TouchedUpdate
from pretrain.train.tables.update import TableUpdate
from pretrain.train.tables.whole_exchange import TableLookup, WholeExchange


class Tables(NamedTuple):
    # The Norm of each layer with a table, in the order of the engine's weights.
    norms: Mapping[int, nn.Module]
    engine: Engine
    exchange: TableExchange
    update: TableUpdate


def build_tables(
    decoder: Decoder,
    weights: Sequence[Weight],
    layers: MegatronLayers,
    config: RunConfig,
    groups: ProcessGroups,
    device: Device,
) -> Tables:
    arch, by_rows = decoder.arch, config.parallel.table_exchange == "rows"
    attentions = {layer: decoder.blocks[layer].attn for layer in arch.table_layers}

    def own_heads(rows: Tensor) -> Tensor:
        rows = rows.unflatten(-1, (-1, arch.head_dim))
        return rows if arch.memory_target == "hidden" else layers.own_kv_heads(rows)

    lookup = TableLookup([attention.m_proj for attention in attentions.values()], own_heads)
    weights = _with_shifted_shards(weights, groups) if by_rows else weights
    engine = Engine(lookup, weights, config, groups, device)
    update: TableUpdate = (
        TouchedUpdate(engine, config.optimizer, compute_dtype(config), device, device.background_threads)
        if config.updates_touched_rows
        else DenseUpdate(engine, device)
    )
    exchange = RowExchange(engine, update, arch, groups, device) if by_rows else WholeExchange(engine, update, device)
    return Tables({layer: attention.m_norm for layer, attention in attentions.items()}, engine, exchange, update)


def _with_shifted_shards(tables: Sequence[Weight], groups: ProcessGroups) -> list[Weight]:
    tensor, data, shifted = groups.tensor.size(), groups.data.size(), []
    for table, shift in zip(tables, shard_shifts(len(tables), tensor * data), strict=True):
        first_row = own_shard(dist.get_rank(), tensor, data, shift) // data * table.placement.local[0]
        placement = dataclasses.replace(table.placement, offset=(first_row, 0))
        shifted.append(table._replace(placement=placement, shard_shift=shift))
    return shifted
