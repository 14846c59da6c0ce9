"""Multi-head latent attention (MLA; DeepSeek-V2): keys and values come from one small latent for each token."""

from dataclasses import dataclass

from pretrain.model.spec.part import Cache, Computing, Form, Mixer, Weight, norm
from pretrain.model.spec.roles import KV_MATRIX, MATRIX, SumOver


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(Mixer):
    """Tensor parallelism treats the latent as one KV head, of which every rank has a copy."""

    latent_size: int
    norm_eps: float

    @property
    def weights(self) -> dict[str, Weight]:
        hidden, values = self.hidden_size, self.num_heads * self.head_dim
        return {
            "q_proj": Weight((self.num_heads * self.score_size, hidden), MATRIX, Form.COLUMN),
            "kv_a_proj": Weight((self.latent_size + self.rope.size, hidden), KV_MATRIX, Form.KV_HEADS, heads=1),
            "kv_a_norm": norm(self.latent_size, self.norm_eps, SumOver.ALL),
            "kv_b_proj": Weight((2 * values, self.latent_size), MATRIX, Form.COLUMN),
            "o_proj": Weight((hidden, values), MATRIX, Form.ROW),
        }

    @property
    def score_size(self) -> int:
        return self.head_dim + self.rope.size

    @property
    def query_groups(self) -> int:
        return 1

    def activation_bytes(self, computing: Computing) -> float:
        """Queries, keys, values and the result are all as wide as the scores."""
        heads = 4 * self.num_heads * self.score_size / computing.tensor_ranks
        return (heads + 2 * self.latent_size) * computing.value_bytes

    def elementwise_values(self, is_backward: bool) -> int:
        return (2 * self.num_heads + 4) * self.head_dim

    def why_not_tensor_size(self, ranks: int) -> str | None:
        return self.why_not_heads(ranks)

    def why_not_cache(self, cache: Cache) -> str | None:
        return "latent attention caches a latent in place of keys and values" if cache.is_an_engines else None
