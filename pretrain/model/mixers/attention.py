"""Memory Attention, V = K + Norm(E[token]), beside standard attention, V = X·Wv, and the variants between them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from pretrain.model.context import Context, Rows
from pretrain.model.layers import Layers
from pretrain.model.mixes import MIXES
from pretrain.model.part import PartModule, Place
from pretrain.model.rope import Rotation, rotate
from pretrain.model.spec.attention import AttentionSpec, Memory
from pretrain.model.spec.part import Weight
from pretrain.model.spec.plugins import VALUE_RULE, loaded_part
from pretrain.model.spec.tables import MEMORY, NGRAMS
from pretrain.model.weights import OneWeight, declare

# The projections of the layer's input, which training computes as one product.
INPUTS = ("q_proj", "k_proj", "v_proj", "gate", "m_gate")


class Attention(PartModule):
    def __init__(self, spec: AttentionSpec, layers: Layers, place: Place) -> None:
        super().__init__()
        weights, memory = spec.weights, spec.memory
        self.layers, self.hidden_size, self.head_dim = layers, spec.hidden_size, spec.head_dim
        self.value_source, self.recalls = spec.value_source, spec.recalls
        self.memory_target = memory.target if memory else None
        self.memory_gate, self.has_ngrams = memory.gate if memory else "none", bool(memory and memory.ngrams)

        self.q_proj, self.k_proj = layers.build(weights["q_proj"]), layers.build(weights["k_proj"])
        self.v_proj = layers.build(weights["v_proj"]) if "v_proj" in weights else None
        if memory:
            self._add_memory(memory, weights, place.folded)
        self.q_norm = layers.build(weights["q_norm"]) if "q_norm" in weights else nn.Identity()
        self.k_norm = layers.build(weights["k_norm"]) if "k_norm" in weights else nn.Identity()
        self.gate = layers.build(weights["gate"]) if "gate" in weights else None
        self.o_proj = layers.build(weights["o_proj"])
        self.inputs = [name for name in INPUTS if name in weights and weights[name].is_matrix]
        layers.fuse(self.input_projections())
        # A place to hook the keys, since a fused k_proj is never called.
        self.observe_keys = nn.Identity()

    def _add_memory(self, memory: Memory, weights: dict[str, Weight], folded: bool) -> None:
        self.m_proj = self.layers.table(memory.tokens)
        if memory.ngrams and not memory.ngrams.shared:
            self.m_ngrams = self.layers.table(memory.ngrams)
        # The norm of a sum cannot be folded into its terms.
        is_normalised = "m_norm" in weights and (self.has_ngrams or not folded)
        self.m_norm = self.layers.build(weights["m_norm"]) if is_normalised else nn.Identity()
        self.m_mix = MemoryMix(memory.mix, weights.get("m_mix"))
        if memory.gate != "none":
            self.m_gate = KeyGate(weights["m_gate"]) if memory.gate == "key" else self.layers.build(weights["m_gate"])

    def forward(self, x: Tensor, rows: Rows, context: Context) -> Tensor:
        memory = None if self.memory_target == "hidden" else self.memory(rows)
        return self.o_proj(self.mix(self.layers.project(x, self.input_projections()), memory, context))

    def mix(self, outputs: Iterable[Tensor], memory: Tensor | None, context: Context) -> Tensor:
        """All between the projections. `memory` is [batch, tokens, kv_heads, head_dim]."""
        # Through `iter`, since the compiler would ask a lazy output for its length.
        projected, backend = dict(zip(self.inputs, list(iter(outputs)), strict=True)), context.attention
        if memory is not None and self.memory_gate == "hidden":
            memory = gated(memory, projected["m_gate"])
        q = self.split_heads(projected["q_proj"])  # [batch, tokens, heads, head_dim]
        k = backend.own_heads(self.observe_keys(self.split_heads(projected["k_proj"])))
        v = backend.own_heads(self.split_heads(projected["v_proj"])) if "v_proj" in projected else None
        q = rotate(self.q_norm(self.add_memory(memory, "query", q)), context.rotation)
        if self.recalls and backend.recall is not None:
            mixed = backend.recall(self, q, k)
        else:
            keys, values = self.keys_and_values(k, v, memory, context.rotation)
            # Under autocast the memory is wider than the projections.
            mixed = backend.attend(q, *backend.extend(keys.to(q.dtype), values.to(q.dtype)))
        mixed = self.add_memory(memory, "output", mixed)
        if "gate" in projected:
            mixed = mixed * self.split_heads(projected["gate"]).sigmoid()
        return mixed.flatten(-2)

    def keys_and_values(
        self, k: Tensor, v: Tensor | None, memory: Tensor | None, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        """By default the values are k + memory."""
        keys = rotate(self.k_norm(self.add_memory(memory, "key", k)), rotation)
        if self.value_source == "key":
            v = k
        elif self.value_source == "rotated_key":
            v = keys
        elif v is None:
            v = torch.zeros_like(k)
        if self.memory_gate == "key":
            memory = self.m_gate(memory, k)
        return keys, self.add_memory(memory, "value", v)

    def memory(self, rows: Rows) -> Tensor | None:
        """Norm(E[token]), or with n-grams Norm(E[token] + Σ G[hash of the last n tokens])."""
        return self.m_norm(rows[MEMORY] + rows[NGRAMS].sum(-3)) if self.has_ngrams else rows.get(MEMORY)

    def add_memory(self, memory: Tensor | None, target: str, x: Tensor) -> Tensor:
        """x + memory if `target` is where this layer's memory enters, which by default is the value."""
        return self.m_mix(x, memory) if target == self.memory_target else x

    def before_norm(self, rows: Rows) -> Tensor | None:
        if self.memory_target != "hidden" or (memory := self.memory(rows)) is None:
            return None
        return self.layers.scatter_tokens(across_query_groups(memory, self.hidden_size // self.head_dim).flatten(-2))

    def row_norm(self, kind: str) -> nn.Module | None:
        is_alone = kind == MEMORY and not self.has_ngrams
        return self.m_norm if is_alone and not isinstance(self.m_norm, nn.Identity) else None

    def compile_pieces(self, compile: Callable) -> None:
        self.mix = compile(self.mix)  # type: ignore[method-assign]

    def input_projections(self) -> list[nn.Module]:
        return [getattr(self, name) for name in self.inputs]

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))


class MemoryMix(nn.Module):
    def __init__(self, name: str, weight: Weight | None) -> None:
        super().__init__()
        self.rule = MIXES.get(name) or loaded_part(VALUE_RULE, name)
        self.weight = nn.Parameter(torch.empty(weight.shape)) if weight else None
        if weight:
            declare(self, weight.role)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        mixed = self.rule.combine(x, across_query_groups(memory, x.shape[-2]), self.weight)  # type: ignore[arg-type]
        return mixed.to(torch.promote_types(x.dtype, memory.dtype))  # a rule may compute in a dtype of its own


class KeyGate(OneWeight):
    """It needs only the key, so MA-Recall can apply it again."""

    def forward(self, memory: Tensor, k: Tensor) -> Tensor:
        return gated(memory, (k * self.weight).sum(-1))


def gated(memory: Tensor, logits: Tensor) -> Tensor:
    """`logits` has one value for each KV head."""
    return 2 * logits.sigmoid()[..., None] * memory


def across_query_groups(memory: Tensor, heads: int) -> Tensor:
    """A table is as wide as the KV heads. A wider target gets each head's row once for each of its query heads."""
    return memory if memory.shape[-2] == heads else memory.repeat_interleave(heads // memory.shape[-2], dim=-2)
