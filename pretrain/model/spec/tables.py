"""A table, as training, planning, exports and inference all see it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pretrain.model.spec.table_index import TableIndex, TokenIndex

if TYPE_CHECKING:
    from torch import Tensor


# Each kind of table goes by its module's path in a block.
MEMORY, NGRAMS, ENGRAM, PER_LAYER = "attn.m_proj", "attn.m_ngrams", "engram.table", "per_layer.table"
# A part that asks for the input embedding finds it among its rows.
EMBEDDING = "embeddings"


@dataclass(frozen=True)
class TableSet:
    """Tables of one kind, shape and index. A step works out their rows once for all of them."""

    kind: str
    index: TableIndex
    heads: int
    head_dim: int
    # Whether a tensor-parallel rank reads only its own heads of a row.
    split_by_head: bool = False
    # Whether those layers all read one table, which then belongs to the decoder.
    shared: bool = False
    starts_at_zero: bool = False
    # Whether its index is given each token's class in place of its ID.
    merges_tokens: bool = False
    # The layers that read them. A part leaves it empty, and the architecture fills it in.
    layers: tuple[int, ...] = ()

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
