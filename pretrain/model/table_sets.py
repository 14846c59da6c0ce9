"""Which tables a model has. Training, planning, exports and inference all work from this list."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .parts import LOADED, TABLE_INDEX
from .table_index import BUILT_IN_INDEX, NgramIndex, PluginIndex, TableIndex, TokenIndex

if TYPE_CHECKING:
    from torch import Tensor

    from .architecture import Architecture

# Each kind of table goes by its module's path in a block.
MEMORY, NGRAMS, ENGRAM, PER_LAYER = "attn.m_proj", "attn.m_ngrams", "engram.table", "per_layer.table"


@dataclass(frozen=True)
class TableSet:
    """Tables of one kind, shape and index. A step works out their rows once for all of them."""

    kind: str
    index: TableIndex
    # The layers that read them.
    layers: tuple[int, ...]
    heads: int
    head_dim: int
    # Whether a tensor-parallel rank reads only its own heads of a row.
    split_by_head: bool = False
    # Whether those layers all read one table, which then belongs to the decoder.
    shared: bool = False

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def shape(self) -> tuple[int, int]:
        return self.index.num_rows, self.width

    def module_name(self, layer: int) -> str:
        """The path in the decoder of the table that this layer reads."""
        return self.kind.rpartition(".")[2] if self.shared else f"layers.{layer}.{self.kind}"

    @property
    def module_names(self) -> list[str]:
        return list(dict.fromkeys(map(self.module_name, self.layers)))

    @property
    def parameters(self) -> int:
        return len(self.module_names) * self.index.num_rows * self.width

    @property
    def is_hashed(self) -> bool:
        return not isinstance(self.index, TokenIndex)

    def row_slices(self, tensor_ranks: int) -> int:
        """Into how many parts tensor parallelism cuts a row. Each rank reads one of them."""
        return min(tensor_ranks, self.heads) if self.split_by_head else 1

    def row_ids(self, recent: "Tensor") -> "Tensor":
        """[..., tokens] for tables that are indexed by token, and [..., tokens, reads] for hashed ones."""
        row_ids = self.index.row_ids(recent)
        return row_ids if self.is_hashed else row_ids[..., 0]


def table_sets(arch: "Architecture") -> tuple[TableSet, ...]:
    tokens, sets = TokenIndex(arch.vocab_size), []
    heads = (arch.num_kv_heads, arch.head_dim, arch.memory_target != "hidden")
    if arch.table_layers:
        sets.append(TableSet(MEMORY, tokens, arch.table_layers, *heads))
    if arch.ngram_orders:
        layers = arch.ngram_layers or arch.table_layers
        sets.append(TableSet(NGRAMS, _ngram_index(arch), layers, *heads, arch.ngram_shared))
    # Engram gives each layer hashes of its own, so each of its tables is a set.
    orders = tuple(order for order in arch.engram_orders for _ in range(arch.engram_heads))
    for layer in arch.engram_layers or ():
        index = NgramIndex(orders, arch.engram_rows, first_seed=(layer + 1) * len(orders))
        sets.append(TableSet(ENGRAM, index, (layer,), 1, arch.engram_head_dim))
    if arch.per_layer_size:
        sets.append(TableSet(PER_LAYER, tokens, tuple(range(arch.num_layers)), 1, arch.per_layer_size))
    return tuple(sets)


def _ngram_index(arch: "Architecture") -> TableIndex:
    if arch.ngram_index == BUILT_IN_INDEX:
        return NgramIndex(arch.ngram_orders, arch.ngram_rows)
    return PluginIndex(arch.ngram_orders, arch.ngram_rows, LOADED.by_name.get((TABLE_INDEX, arch.ngram_index)))
