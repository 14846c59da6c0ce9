"""The numbers and switches that define a model. docs/config.md describes each."""

from dataclasses import dataclass

from .mixes import MIXES


@dataclass(frozen=True)
class Architecture:
    attention: str
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    intermediate_size: int
    vocab_size: int
    qk_norm: bool = False
    gate: bool = False
    window: int | None = None
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    memory_norm_eps: float = 1e-5
    value_source: str = "key"
    memory_target: str = "value"
    memory_norm: bool = True
    memory_mix: str = "add"
    memory_layers: tuple[int, ...] | None = None
    residual: str = "sum"
    attnres_block_size: int = 1
    # 0 stands for hidden_size / num_heads.
    head_dim: int = 0
    tie_embeddings: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // self.num_heads)

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def has_tables(self) -> bool:
        return self.attention == "memory"

    @property
    def table_layers(self) -> tuple[int, ...]:
        return tuple(sorted(self.memory_layers or range(self.num_layers))) if self.has_tables else ()

    @property
    def mix_size(self) -> int:
        mix = MIXES[self.memory_mix]
        return 0 if mix.start is None else self.head_dim if mix.per_channel else 1

    def row_slices(self, tensor_ranks: int) -> int:
        """Into how many parts tensor parallelism cuts a table's row. Each rank reads one of them."""
        return 1 if self.memory_target == "hidden" else min(tensor_ranks, self.num_kv_heads)

    def value_source_of(self, layer: int) -> str:
        """A layer without a table is standard attention."""
        return self.value_source if layer in self.table_layers else "projection"
