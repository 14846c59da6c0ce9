"""The numbers and switches that define a model. docs/config.md describes each."""

from dataclasses import dataclass

from .mixes import MIXES, Mix
from .parts import LOADED, TABLE_INDEX, VALUE_RULE, loaded_part
from .table_index import BUILT_IN_INDEX
from .table_sets import TableSet, table_sets

ENGRAM_KERNEL = 4
# SDPA takes a document mask or a window only as a matrix, which is built for this many queries at a time.
MASKED_QUERIES = 512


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
    memory_gate: str = "none"
    ngram_orders: tuple[int, ...] = ()
    ngram_rows: int = 2**20
    ngram_layers: tuple[int, ...] | None = None
    ngram_shared: bool = False
    engram_layers: tuple[int, ...] | None = None
    engram_orders: tuple[int, ...] = (2, 3)
    engram_heads: int = 8
    engram_head_dim: int = 64
    engram_rows: int = 2**20
    per_layer_size: int | None = None
    latent_size: int = 512
    latent_rope_size: int = 64
    ngram_index: str = BUILT_IN_INDEX

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, list):  # as configs spell them
                object.__setattr__(self, name, tuple(sorted(value)))
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // self.num_heads)

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def rope_size(self) -> int:
        """How many of a head's channels RoPE turns."""
        return self.latent_rope_size if self.attention == "latent" else self.head_dim

    @property
    def score_size(self) -> int:
        """The width of one head in the attention kernel."""
        return self.head_dim + self.latent_rope_size * (self.attention == "latent")

    @property
    def table_sets(self) -> tuple[TableSet, ...]:
        return table_sets(self)

    @property
    def has_tables(self) -> bool:
        """Of any kind."""
        return bool(self.table_sets)

    @property
    def table_layers(self) -> tuple[int, ...]:
        """The layers with Memory Attention."""
        return tuple(sorted(self.memory_layers or range(self.num_layers))) if self.attention == "memory" else ()

    def tables_of(self, layer: int) -> dict[str, TableSet]:
        """By their kind."""
        return {tables.kind: tables for tables in self.table_sets if layer in tables.layers}

    @property
    def longest_ngram(self) -> int:
        return max([1, *self.ngram_orders, *(self.engram_orders if self.engram_layers else ())])

    @property
    def reach(self) -> int:
        """How many tokens back anything but attention reads."""
        convolution = (ENGRAM_KERNEL - 1) * max(self.engram_orders) if self.engram_layers else 0
        return max(self.longest_ngram - 1, convolution)

    @property
    def plugin_parts(self) -> dict[str, str]:
        """By kind, the names of the parts that are not built in."""
        rule = {} if self.memory_mix in MIXES else {VALUE_RULE: self.memory_mix}
        return rule | ({} if self.ngram_index == BUILT_IN_INDEX else {TABLE_INDEX: self.ngram_index})

    @property
    def mix(self) -> Mix:
        return MIXES.get(self.memory_mix) or loaded_part(VALUE_RULE, self.memory_mix)

    @property
    def mix_size(self) -> int:
        """0 if the rule's plugin is not loaded, since a report counts parameters without running it."""
        mix = MIXES.get(self.memory_mix) or LOADED.by_name.get((VALUE_RULE, self.memory_mix))
        return 0 if mix is None or mix.start is None else self.head_dim if mix.per_channel else 1

    @property
    def why_no_recall(self) -> str | None:
        """MA-Recall needs values that depend only on keys and token IDs."""
        if not self.table_layers:
            return "this model has no Memory Attention"
        if self.value_source == "projection" or self.memory_gate == "hidden":
            cause = "value_source is projection" if self.value_source == "projection" else "memory_gate is hidden"
            return f"this model's values need the hidden state ({cause}), which the cache does not store"
        return None

    def value_source_of(self, layer: int) -> str:
        """A layer without a table is standard attention."""
        return self.value_source if layer in self.table_layers else "projection"
