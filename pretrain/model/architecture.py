"""The numbers and switches that define a model."""

from dataclasses import dataclass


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

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def has_tables(self) -> bool:
        return self.attention == "memory"
