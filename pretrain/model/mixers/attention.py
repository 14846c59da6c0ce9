"""Memory Attention, V = K + Norm(E[token]), beside standard attention, V = X·Wv, and the variants between them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from pretrain.model.context import Context, Rows
from pretrain.model.layers import Layers
from pretrain.model.mixers.memory_reader import MemoryReader, across_query_groups, gated
from pretrain.model.part import Place
from pretrain.model.rope import Rotation, rotate
from pretrain.model.spec.attention import AttentionSpec

# The projections of the layer's input, which training computes as one product.
INPUTS = ("q_proj", "k_proj", "v_proj", "gate", "m_gate")


class Attention(MemoryReader):
    def __init__(self, spec: AttentionSpec, layers: Layers, place: Place) -> None:
        super().__init__(spec, layers)
        weights, memory = spec.weights, spec.memory
        self.hidden_size, self.recalls = spec.hidden_size, spec.recalls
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

    def before_norm(self, rows: Rows) -> Tensor | None:
        if self.memory_target != "hidden" or (memory := self.memory(rows)) is None:
            return None
        return self.layers.scatter_tokens(across_query_groups(memory, self.hidden_size // self.head_dim).flatten(-2))

    def compile_pieces(self, compile: Callable) -> None:
        self.mix = compile(self.mix)  # type: ignore[method-assign]
