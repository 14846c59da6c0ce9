"""Memory Attention, V = K + Norm(E[token]), beside standard attention, V = X·Wv, and the variants between them."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .kernels import AttentionMask, attend
from .layers import Layers
from .lookback import Lookback
from .memory_gates import HIDDEN_GATE, KeyGate, gated
from .norm import RMSNorm
from .roles import KV_MATRIX, MATRIX, TABLE, ZERO_TABLE, SumOver, declare, vector
from .rope import Rotation, rotate
from .table_sets import MEMORY, NGRAMS

# By the kind of table, the rows that a block reads for the tokens in hand: [batch, tokens, heads, head_dim], with an
# axis for the reads before the heads if the table is hashed. They have been through the block's `row_norm`.
Rows = Mapping[str, Tensor]


class Context(NamedTuple):
    """What all layers share in one forward pass."""

    rotation: Rotation
    mask: AttentionMask
    lookback: Lookback | None = None


# Attends in our kernel's place, as through a cache. It takes the finished queries, and the keys, values and memory
# that `keys_and_values` takes.
Attend = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layers: Layers, layer: int, folded: bool) -> None:
        super().__init__()
        hidden, kv_heads, head_dim = arch.hidden_size, arch.num_kv_heads, arch.head_dim
        self.head_dim, self.layers = head_dim, layers
        self.value_source = arch.value_source_of(layer)
        self.memory_target = arch.memory_target if layer in arch.table_layers else None
        self.q_proj = declare(layers.column(hidden, arch.query_size), MATRIX)
        self.k_proj = declare(layers.kv_heads(hidden, kv_heads, head_dim), KV_MATRIX)
        projected = self.value_source == "projection"
        self.v_proj = declare(layers.kv_heads(hidden, kv_heads, head_dim), KV_MATRIX) if projected else None
        self.has_ngrams, self.memory_gate = NGRAMS in arch.tables_of(layer), "none"
        if self.memory_target:
            self._add_tables(arch, layer, folded)
        self.q_norm = RMSNorm(head_dim, arch.norm_eps, SumOver.ALL) if arch.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(head_dim, arch.norm_eps, SumOver.ALL) if arch.qk_norm else nn.Identity()
        self.gate = declare(layers.column(hidden, arch.query_size), MATRIX) if arch.gate else None
        self.o_proj = declare(layers.row(arch.query_size, hidden), MATRIX)
        layers.fuse(self.input_projections())
        # A place to hook the keys, since a fused k_proj is never called.
        self.observe_keys = nn.Identity()

    def _add_tables(self, arch: Architecture, layer: int, folded: bool) -> None:
        layers, tables = self.layers, arch.tables_of(layer)
        # Memory that joins the hidden state is whole on every rank. Any other is split by head.
        sum_over = SumOver.NONE if self.memory_target == "hidden" else SumOver.ALL
        # The norm of a sum cannot be folded into its terms.
        normalised = arch.memory_norm and (self.has_ngrams or not folded)
        self.m_proj = declare(layers.embedding(*tables[MEMORY].shape), TABLE)
        if self.has_ngrams and not arch.ngram_shared:
            self.m_ngrams = declare(layers.embedding(*tables[NGRAMS].shape), ZERO_TABLE)
        self.m_norm = RMSNorm(self.head_dim, arch.memory_norm_eps, sum_over) if normalised else nn.Identity()
        self.m_mix, self.memory_gate = MemoryMix(arch, sum_over), arch.memory_gate
        if self.memory_gate == "hidden":
            self.m_gate = declare(layers.kv_heads(arch.hidden_size, arch.num_kv_heads, 1), HIDDEN_GATE)
        elif self.memory_gate == "key":
            self.m_gate = KeyGate(self.head_dim)

    def input_projections(self) -> list[nn.Module]:
        memory_gate = self.m_gate if self.memory_gate == "hidden" else None
        modules = (self.q_proj, self.k_proj, self.v_proj, self.gate, memory_gate)
        return [module for module in modules if module is not None]

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))

    def memory(self, rows: Rows) -> Tensor | None:
        """Norm(E[token]), or with n-grams Norm(E[token] + Σ G[hash of the last n tokens])."""
        return self.m_norm(rows[MEMORY] + rows[NGRAMS].sum(-3)) if self.has_ngrams else rows.get(MEMORY)

    def add_memory(self, memory: Tensor | None, target: str, x: Tensor) -> Tensor:
        """x + memory if `target` is where this layer's memory enters, which by default is the value."""
        return self.m_mix(x, memory) if target == self.memory_target else x

    def keys_and_values(
        self, k: Tensor, v: Tensor | None, memory: Tensor | None, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        """`memory` is Norm(E[token]), wherever it came from. By default the values are k + memory."""
        keys = rotate(self.k_norm(self.add_memory(memory, "key", k)), rotation)
        if v is None:
            v = k if self.value_source == "key" else keys if self.value_source == "rotated_key" else torch.zeros_like(k)
        return keys, self.add_memory(self.m_gate(memory, k) if self.memory_gate == "key" else memory, "value", v)

    def forward(self, x: Tensor, memory: Tensor | None, context: Context, through: Attend | None) -> Tensor:
        return self.o_proj(self.mix(self.layers.project(x, self.input_projections()), memory, context, through))

    def mix(self, inputs: Iterable[Tensor], memory: Tensor | None, context: Context, through: Attend | None) -> Tensor:
        """All between the projections. It never communicates, so it compiles whole under tensor parallelism."""
        projected = list(iter(inputs))  # the compiler would ask a lazy input for its length
        if memory is not None and self.memory_gate == "hidden":
            memory = gated(memory, projected.pop())
        q, k, *others = [self.split_heads(x) for x in projected]
        k, v = self.observe_keys(k), None if self.v_proj is None else others[0]
        q = rotate(self.q_norm(self.add_memory(memory, "query", q)), context.rotation)
        if through is None:
            mixed = attend(q, *self.keys_and_values(k, v, memory, context.rotation), context.mask)
        else:
            mixed = through(q, k, v, memory)
        mixed = self.add_memory(memory, "output", mixed)
        return (mixed if self.gate is None else mixed * others[-1].sigmoid()).flatten(-2)


class MemoryMix(nn.Module):
    def __init__(self, arch: Architecture, sum_over: SumOver) -> None:
        super().__init__()
        self.rule = arch.mix
        start = float(self.rule.start or 0)
        self.weight = nn.Parameter(torch.full([arch.mix_size], start)) if arch.mix_size else None
        declare(self, vector(start, sum_over))

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        mixed = self.rule.combine(x, across_query_groups(memory, x.shape[-2]), self.weight)  # type: ignore[arg-type]
        return mixed.to(torch.promote_types(x.dtype, memory.dtype))  # a rule may compute in a dtype of its own


def across_query_groups(memory: Tensor, heads: int) -> Tensor:
    """A table is as wide as the KV heads. A wider target gets each head's row once for each of its query heads."""
    return memory if memory.shape[-2] == heads else memory.repeat_interleave(heads // memory.shape[-2], dim=-2)
