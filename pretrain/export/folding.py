"""Folding: applies each table's norm once, so that inference needs one gather and one add for a value."""

from typing import NamedTuple

import torch
from torch import Tensor

from pretrain.export.sources import Source
from pretrain.model.attention import Attention
from pretrain.model.decoder import meta_model
from pretrain.model.layers import Layers
from pretrain.model.norm import rms_norm
from pretrain.model.roles import declared_weights

ROWS_AT_A_TIME = 4096


class FoldableTable(NamedTuple):
    layer: int
    # The names of the two tensors that become one.
    table: str
    norm: str


def foldable_tables(source: Source) -> dict[str, FoldableTable]:
    """By the table's name. There are none if the source is folded already, or its tables have no norm."""
    model = meta_model(source.arch, source.folded)
    names = {module: name for name, module, _ in declared_weights(model)}
    attentions = {layer: model.model.blocks[layer].attn for layer in source.arch.table_layers}
    return {
        names[attention.m_proj]: FoldableTable(layer, names[attention.m_proj], names[attention.m_norm])
        for layer, attention in attentions.items()
        if attention.m_norm in names
    }


def folded_table(source: Source, foldable: FoldableTable, dtype: torch.dtype) -> Tensor:
    """Normalised in fp32, and then cast."""
    table, weight, arch = source.tensor(foldable.table), source.tensor(foldable.norm), source.arch
    folded = torch.empty(table.shape, dtype=dtype)
    for rows, out in zip(table.split(ROWS_AT_A_TIME), folded.split(ROWS_AT_A_TIME), strict=True):
        out.copy_(rms_norm(rows.float().unflatten(1, (-1, arch.head_dim)), weight, arch.memory_norm_eps).flatten(1))
    return folded


def looked_up_rows(source: Source, foldable: FoldableTable) -> Tensor:
    """Every row as the unfolded layer itself looks it up, against which to check a folded table."""
    with torch.device("meta"):
        attention = Attention(source.arch, Layers(), foldable.layer, folded=False)
    table = source.tensor(foldable.table).float()
    attention.m_proj.load_state_dict({"weight": table}, assign=True)
    attention.m_norm.load_state_dict({"weight": source.tensor(foldable.norm).float()}, assign=True)
    return torch.cat([attention.look_up(ids).flatten(1) for ids in torch.arange(len(table)).split(ROWS_AT_A_TIME)])
