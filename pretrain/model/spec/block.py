"""A block: a mixer and a feed-forward, and any parts before and after them."""

from dataclasses import dataclass

from pretrain.model.spec.part import Computing, Mixer, Part, Weight, norm
from pretrain.model.spec.roles import vector
from pretrain.model.spec.tables import TableSet

# Pairs of a module's name in the block and its part.
NamedParts = tuple[tuple[str, Part], ...]


@dataclass(frozen=True)
class ResidualSpec:
    """How a sublayer reads the outputs before it: their sum, or with a block size AttnRes (arXiv 2603.15031)."""

    hidden_size: int
    norm_eps: float
    attnres_block_size: int | None

    @property
    def norm(self) -> Weight:
        return norm(self.hidden_size, self.norm_eps)

    @property
    def query(self) -> Weight | None:
        return Weight((self.hidden_size,), vector(0.0)) if self.attnres_block_size else None

    @property
    def weights(self) -> list[Weight]:
        """Of one sublayer, or of the model's end."""
        return [self.norm, self.query] if self.query else [self.norm]


@dataclass(frozen=True)
class BlockSpec:
    residual: ResidualSpec
    mixer: Mixer
    feed_forward: Part
    # These add to the residual stream as it is, without a norm.
    before: NamedParts = ()
    after: NamedParts = ()

    @property
    def parts(self) -> dict[str, Part]:
        """By their modules' names, which are part of the stored format."""
        return {**dict(self.before), "attn": self.mixer, "mlp": self.feed_forward, **dict(self.after)}

    @property
    def weights(self) -> list[Weight]:
        return [
            *self.residual.weights * 2,
            *(weight for part in self.parts.values() for weight in part.weights.values()),
        ]

    @property
    def tables(self) -> list[TableSet]:
        return [tables for part in self.parts.values() for tables in part.tables]

    @property
    def is_llamas(self) -> bool:
        return self.residual.query is None and all(part.is_llamas for part in self.parts.values())

    def activation_bytes(self, computing: Computing) -> float:
        """For a token. Eager norms also keep their fp32 activations."""
        norms = 2 * computing.value_bytes + (0 if computing.is_compiled else 16)
        stream = computing.stream * (2 * computing.value_bytes + (0 if computing.is_selective else norms))
        return stream + sum(part.activation_bytes(computing) for part in self.parts.values())
