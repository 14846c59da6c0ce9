"""Parameter counts, by arithmetic."""

from typing import NamedTuple

from pretrain.config.schema import RunConfig
from pretrain.model.architecture import ENGRAM_KERNEL, Architecture


class ParameterCount(NamedTuple):
    # 0 if the input embedding is tied to the output projection.
    embedding: int
    head: int
    block_matrices: int
    # Norm weights and learned mixes.
    vectors: int
    tables: int

    @property
    def matrices(self) -> int:
        """The weights that every token is multiplied by."""
        return self.block_matrices + self.head

    @property
    def dense(self) -> int:
        return self.embedding + self.matrices + self.vectors

    @property
    def total(self) -> int:
        return self.dense + self.tables


def block_matrix_shapes(arch: Architecture) -> list[tuple[int, int]]:
    """Of all layers, with the sides of each in either order."""
    hidden, layers, tables = arch.hidden_size, arch.num_layers, len(arch.table_layers)
    sides = [arch.num_heads * arch.score_size] + [arch.query_size] * (1 + arch.gate) + [arch.intermediate_size] * 3
    sides = [*sides, *[arch.per_layer_size or 0] * 3] * layers
    sides += [len(arch.engram_orders) * arch.engram_heads * arch.engram_head_dim] * 2 * len(arch.engram_layers or ())
    sides += [arch.num_kv_heads] * tables * (arch.memory_gate == "hidden")
    if arch.attention == "latent":
        latent = [(hidden, arch.latent_size + arch.latent_rope_size), (arch.latent_size, 2 * arch.query_size)] * layers
        return [(hidden, side) for side in sides if side] + latent
    projected_values = sum(arch.value_source_of(layer) == "projection" for layer in range(layers))
    return [(hidden, side) for side in sides + [arch.kv_size] * (layers + projected_values) if side]


def _vector_values(arch: Architecture) -> int:
    hidden, layers = arch.hidden_size, arch.num_layers
    sublayers = (2 * layers + 1) * hidden * (2 if arch.residual == "attnres" else 1)
    attention = layers * (2 * arch.head_dim * arch.qk_norm + arch.latent_size * (arch.attention == "latent"))
    memory = len(arch.table_layers) * (arch.head_dim * (arch.memory_norm + (arch.memory_gate == "key")) + arch.mix_size)
    engram = len(arch.engram_layers or ()) * (3 + ENGRAM_KERNEL) * hidden
    return (
        sublayers
        + attention
        + memory
        + engram
        + (layers * (arch.per_layer_size + hidden) if arch.per_layer_size else 0)
    )


def count_parameters(arch: Architecture) -> ParameterCount:
    return ParameterCount(
        embedding=0 if arch.tie_embeddings else arch.vocab_size * arch.hidden_size,
        head=arch.vocab_size * arch.hidden_size,
        block_matrices=sum(rows * columns for rows, columns in block_matrix_shapes(arch)),
        vectors=_vector_values(arch),
        tables=sum(tables.parameters for tables in arch.table_sets),
    )


def muon_parameters(config: RunConfig) -> int:
    """They have one moment, where the others have Adam's two."""
    return count_parameters(config.model.architecture).block_matrices * (config.optimizer.name == "muon")
