"""Folding: applies each table's norm once, so that inference needs one gather and one add for a value."""

from typing import NamedTuple

import torch
from torch import Tensor

from pretrain.export.sources import Source
from pretrain.model.decoder import Block, meta_model
from pretrain.model.layers import Layers
from pretrain.model.norm import rms_norm
from pretrain.model.roles import declared_weights
from pretrain.model.table_sets import MEMORY


class FoldableTable(NamedTuple):
    layer: int
    # The names of the two tensors that become one.
    table: str
    norm: str


def foldable_tables(source: Source) -> dict[str, FoldableTable]:
    """By the table's name. A table is not among them if it is folded already, has no norm, or is added to n-grams."""
    model = meta_model(source.arch, source.folded)
    names = {module: name for name, module, _ in declared_weights(model)}
    return {
        names[block.attn.m_proj]: FoldableTable(layer, names[block.attn.m_proj], names[norm])
        for layer, block in enumerate(model.model.blocks)
        if layer in source.arch.table_layers and (norm := block.row_norm(MEMORY))
    }


def folded_rows(source: Source, foldable: FoldableTable, rows: slice) -> Tensor:
    """In fp32."""
    heads = source.rows(foldable.table, rows).float().unflatten(1, (-1, source.arch.head_dim))
    return rms_norm(heads, source.rows(foldable.norm, slice(None)), source.arch.memory_norm_eps).flatten(1)


def looked_up_rows(source: Source, foldable: FoldableTable, rows: slice) -> Tensor:
    """The rows as the unfolded layer itself reads them, against which to check a folded table."""
    with torch.device("meta"):
        block = Block(source.arch, Layers(), foldable.layer, folded=False)
    block.attn.m_norm.load_state_dict({"weight": source.rows(foldable.norm, slice(None)).float()}, assign=True)
    tables = source.arch.tables_of(foldable.layer)[MEMORY]
    return block.finished_rows(tables, source.rows(foldable.table, rows).float()).flatten(1)
