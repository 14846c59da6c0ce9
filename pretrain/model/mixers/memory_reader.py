"""What every mixer that can read Norm(E[token]) has in common."""

import torch
from torch import Tensor, nn

from pretrain.model.context import Rows
from pretrain.model.layers import Layers
from pretrain.model.mixes import MIXES
from pretrain.model.part import PartModule
from pretrain.model.spec.memory import Memory, MemoryMixer
from pretrain.model.spec.part import Weight
from pretrain.model.spec.plugins import VALUE_RULE, loaded_part
from pretrain.model.spec.tables import MEMORY, NGRAMS
from pretrain.model.weights import OneWeight, declare


class MemoryReader(PartModule):
    # The names of the projections of the layer's input, which training computes as one product.
    inputs: list[str]

    def __init__(self, spec: MemoryMixer, layers: Layers) -> None:
        super().__init__()
        memory = spec.memory
        self.layers, self.head_dim, self.value_source = layers, spec.head_dim, spec.value_source
        self.memory_target = memory.target if memory else None
        self.memory_gate, self.has_ngrams = memory.gate if memory else "none", bool(memory and memory.ngrams)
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

    def memory(self, rows: Rows) -> Tensor | None:
        """Norm(E[token]), or with n-grams Norm(E[token] + Σ G[hash of the last n tokens])."""
        return self.m_norm(rows[MEMORY] + rows[NGRAMS].sum(-3)) if self.has_ngrams else rows.get(MEMORY)

    def add_memory(self, memory: Tensor | None, target: str, x: Tensor) -> Tensor:
        """x + memory if `target` is where this layer's memory enters, which by default is the value."""
        return self.m_mix(x, memory) if target == self.memory_target else x

    def row_norm(self, kind: str) -> nn.Module | None:
        is_alone = kind == MEMORY and not self.has_ngrams
        return self.m_norm if is_alone and not isinstance(self.m_norm, nn.Identity) else None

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
