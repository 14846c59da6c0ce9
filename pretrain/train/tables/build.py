"""Gives the tables their engine, exchange and update, as the config asks."""

from collections.abc import Sequence

from torch import Tensor

from pretrain.config.schema import RunConfig
from pretrain.model.decoder import Decoder
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import MegatronLayers
from pretrain.train.optim.engine import Engine
from pretrain.train.optim.weights import Weight
from pretrain.train.tables.row_exchange import RowExchange, rotate_shards
from pretrain.train.tables.tables import Tables
from pretrain.train.tables.update import DenseUpdate
from pretrain.train.tables.whole_exchange import TableLookup, WholeExchange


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
    weights = rotate_shards(weights, groups.data.size()) if by_rows else weights
    engine = Engine(lookup, weights, config, groups, device)
    update = DenseUpdate(engine, device)
    exchange = RowExchange(engine, update, arch, groups, device) if by_rows else WholeExchange(engine, device)
    return Tables({layer: attention.m_norm for layer, attention in attentions.items()}, engine, exchange, update)
