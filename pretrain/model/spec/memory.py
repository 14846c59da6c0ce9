"""The memory that a mixer may read: Norm(E[token]), and how it joins the mixer's values."""

from dataclasses import dataclass, replace

from pretrain.model.spec.part import Computing, Mixer, Part, Weight, norm
from pretrain.model.spec.roles import SumOver, vector
from pretrain.model.spec.tables import TableSet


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
class MemoryMixer(Mixer):
    value_source: str = "projection"
    memory: Memory | None = None

    @property
    def tables(self) -> tuple[TableSet, ...]:
        return tuple(filter(None, (self.memory.tokens, self.memory.ngrams))) if self.memory else ()

    @property
    def reach(self) -> int:
        return max((max(tables.index.read_orders) - 1 for tables in self.tables), default=0)

    def ngram_bytes(self, computing: Computing) -> float:
        """What the backward pass needs of a token's n-grams."""
        if not (self.memory and (ngrams := self.memory.ngrams)):
            return 0
        width = ngrams.width // ngrams.row_slices(computing.tensor_ranks)
        # An eager norm keeps two fp32 values for each one that it takes.
        return width * (len(ngrams.index.read_orders) * computing.value_bytes if computing.is_fused else 8)

    def why_not_grafted(self, trained: Part | None) -> str | None:
        if not (self.memory and isinstance(trained, MemoryMixer)):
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
