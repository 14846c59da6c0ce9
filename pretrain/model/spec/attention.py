"""Standard attention, Memory Attention, and the variants between them."""

from dataclasses import dataclass, replace

from pretrain.model.spec.part import Cache, Computing, Form, Mixer, Part, Weight, norm
from pretrain.model.spec.roles import KV_MATRIX, MATRIX, SumOver, vector
from pretrain.model.spec.tables import TableSet

# Both gates start at 1, so a gated model starts as an ungated one.
HIDDEN_GATE = replace(KV_MATRIX, initial_value=0.0)


@dataclass(frozen=True)
class Memory:
    """docs/reference/model.md describes each choice."""

    tokens: TableSet
    ngrams: TableSet | None
    target: str
    norm_eps: float | None
    gate: str
    mix: str
    # The size and the first value of the weight that the mix learns.
    mix_size: int
    mix_start: float

    @property
    def weights(self) -> dict[str, Weight]:
        # Memory that joins the hidden state is whole on every rank. Any other is split by head.
        sum_over = SumOver.NONE if self.target == "hidden" else SumOver.ALL
        weights = {}
        if self.norm_eps:
            weights["m_norm"] = norm(self.tokens.head_dim, self.norm_eps, sum_over)
        if self.mix_size:
            weights["m_mix"] = Weight((self.mix_size,), vector(self.mix_start, sum_over))
        if self.gate == "key":
            weights["m_gate"] = Weight((self.tokens.head_dim,), vector(0.0, SumOver.ALL))
        return weights


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Mixer):
    value_source: str = "projection"
    qk_norm_eps: float | None = None
    gate: bool = False
    memory: Memory | None = None

    @property
    def weights(self) -> dict[str, Weight]:
        hidden, queries, heads = self.hidden_size, self.num_heads * self.head_dim, self.num_kv_heads
        to_queries = Weight((queries, hidden), MATRIX, Form.COLUMN)
        to_keys = Weight((heads * self.head_dim, hidden), KV_MATRIX, Form.KV_HEADS, heads=heads)
        weights = {"q_proj": to_queries, "k_proj": to_keys, "o_proj": Weight((hidden, queries), MATRIX, Form.ROW)}
        if self.value_source == "projection":
            weights["v_proj"] = to_keys
        if self.qk_norm_eps:
            weights["q_norm"] = weights["k_norm"] = norm(self.head_dim, self.qk_norm_eps, SumOver.ALL)
        if self.gate:
            weights["gate"] = to_queries
        if self.memory and self.memory.gate == "hidden":
            weights["m_gate"] = Weight((heads, hidden), HIDDEN_GATE, Form.KV_HEADS, heads=heads)
        return weights | (self.memory.weights if self.memory else {})

    @property
    def tables(self) -> tuple[TableSet, ...]:
        return tuple(filter(None, (self.memory.tokens, self.memory.ngrams))) if self.memory else ()

    def activation_bytes(self, computing: Computing) -> float:
        query_wide = 4 if self.gate else 2
        values = (query_wide * self.num_heads + 3 * self.num_kv_heads) * self.head_dim
        total = values / computing.tensor_ranks * computing.value_bytes
        if self.memory and (ngrams := self.memory.ngrams):
            width = ngrams.width // ngrams.row_slices(computing.tensor_ranks)
            # An eager norm keeps two fp32 values for each one that it takes.
            total += width * (len(ngrams.index.read_orders) * computing.value_bytes if computing.is_fused else 8)
        return total

    def elementwise_values(self, is_backward: bool) -> int:
        return (2 * self.num_heads + 4 * self.num_kv_heads) * self.head_dim

    @property
    def reach(self) -> int:
        return max((max(tables.index.read_orders) - 1 for tables in self.tables), default=0)

    @property
    def recalls(self) -> bool:
        return self.memory is not None and self.value_source != "projection" and self.memory.gate != "hidden"

    @property
    def is_llamas(self) -> bool:
        """Every field of this class has its default."""
        return self == AttentionSpec(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            rope=self.rope,
        )

    def why_not_tensor_size(self, ranks: int) -> str | None:
        return self.why_not_heads(ranks)

    def why_not_cache(self, cache: Cache) -> str | None:
        if cache is Cache.RECALL and self.memory and not self.recalls:
            cause = "value_source is projection" if self.value_source == "projection" else "memory_gate is hidden"
            return f"this model's values need the hidden state ({cause}), which the cache does not store"
        return super().why_not_cache(cache)

    def why_not_grafted(self, trained: Part | None) -> str | None:
        if not (self.memory and isinstance(trained, AttentionSpec)):
            return super().why_not_grafted(trained)
        if trained.memory is None:
            if self.value_source != "projection":
                return "a graft keeps the model's own values, X·Wv. Add --set model.value_source=projection"
            return replace(self, memory=None).why_not_grafted(trained)
        ngrams = self.memory.ngrams if trained.memory.ngrams else None
        gate = "none" if trained.memory.gate == "none" else self.memory.gate
        return Part.why_not_grafted(replace(self, memory=replace(self.memory, ngrams=ngrams, gate=gate)), trained)

    def without_tables(self) -> Part:
        return replace(self, memory=None)
