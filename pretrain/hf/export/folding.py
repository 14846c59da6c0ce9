"""Folding: applies each table's norm once, so that inference needs one gather and one add for a value."""

from typing import NamedTuple

import torch
from torch import Tensor

from pretrain.hf.export.sources import Source
from pretrain.model.block import Block
from pretrain.model.decoder import meta_model
from pretrain.model.layers import Layers
from pretrain.model.norm import rms_norm
from pretrain.model.spec.tables import MEMORY
from pretrain.model.weights import declared_weights


class FoldableTable(NamedTuple):
    layer: int
    # The names of the two tensors that become one.
    table: str
    norm: str


def foldable_tables(source: Source) -> dict[str, FoldableTable]:
    """By the table's name. A table is not among them if it is folded already, has no norm, or is added to n-grams."""
    model = meta_model(source.arch, source.folded)
    names = {module: name for name, module, _ in declared_weights(model)}
    foldable = {}
    for layer in source.arch.table_layers:
        block = model.model.blocks[layer]
        if norm := block.row_norm(MEMORY):
            table = names[block.get_submodule(MEMORY)]
            foldable[table] = FoldableTable(layer, table, names[norm])
    return foldable


def folded_rows(source: Source, foldable: FoldableTable, rows: slice) -> Tensor:
    """In fp32."""
    head_dim = source.arch.tables_of(foldable.layer)[MEMORY].head_dim
    heads = source.rows(foldable.table, rows).float().unflatten(1, (-1, head_dim))
    return rms_norm(heads, source.rows(foldable.norm, slice(None)), source.arch.memory_norm_eps).flatten(1)


def looked_up_rows(source: Source, foldable: FoldableTable, rows: slice) -> Tensor:
    """The rows as the unfolded layer itself reads them, against which to check a folded table."""
    with torch.device("meta"):
        block = Block(source.arch.blocks[foldable.layer], Layers(), foldable.layer, folded=False)
    block.get_submodule("attn.m_norm").load_state_dict(
        {"weight": source.rows(foldable.norm, slice(None)).float()}, assign=True
    )
    tables = source.arch.tables_of(foldable.layer)[MEMORY]
    return block.finished_rows(tables, source.rows(foldable.table, rows).float()).flatten(1)
