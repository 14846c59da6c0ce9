"""Standard attention, Memory Attention, and the variants between them."""

from dataclasses import dataclass, replace

from pretrain.model.spec.memory import MemoryMixer
from pretrain.model.spec.part import Cache, Computing, Form, Weight, norm
from pretrain.model.spec.roles import KV_MATRIX, MATRIX, SumOver

# Both gates start at 1, so a gated model starts as an ungated one.
HIDDEN_GATE = replace(KV_MATRIX, initial_value=0.0)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MemoryMixer):
    qk_norm_eps: float | None = None
    gate: bool = False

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

    def activation_bytes(self, computing: Computing) -> float:
        query_wide = 4 if self.gate else 2
        values = (query_wide * self.num_heads + 3 * self.num_kv_heads) * self.head_dim
        return values / computing.tensor_ranks * computing.value_bytes + self.ngram_bytes(computing)

    def elementwise_values(self, is_backward: bool) -> int:
        return (2 * self.num_heads + 4 * self.num_kv_heads) * self.head_dim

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
