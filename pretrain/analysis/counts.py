"""Parameter counts, by arithmetic."""

from typing import NamedTuple

from pretrain.config.schema import RunConfig
from pretrain.model.architecture import Architecture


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
    """Of all layers, each as (hidden size, its other side)."""
    projected_values = sum(arch.value_source_of(layer) == "projection" for layer in range(arch.num_layers))
    block = [arch.query_size] * (2 + arch.gate) + [arch.kv_size] + [arch.intermediate_size] * 3
    return [(arch.hidden_size, side) for side in block * arch.num_layers + [arch.kv_size] * projected_values]


def count_parameters(arch: Architecture) -> ParameterCount:
    hidden, layers, tables = arch.hidden_size, arch.num_layers, len(arch.table_layers)
    sublayer_vectors = (2 * layers + 1) * hidden * (2 if arch.residual == "attnres" else 1)
    memory_vectors = tables * (arch.head_dim * arch.memory_norm + arch.mix_size)
    return ParameterCount(
        embedding=0 if arch.tie_embeddings else arch.vocab_size * hidden,
        head=arch.vocab_size * hidden,
        block_matrices=sum(rows * columns for rows, columns in block_matrix_shapes(arch)),
        vectors=sublayer_vectors + layers * 2 * arch.head_dim * arch.qk_norm + memory_vectors,
        tables=tables * arch.vocab_size * arch.kv_size,
    )


def muon_parameters(config: RunConfig) -> int:
    """They have one moment, where the others have Adam's two."""
    return count_parameters(config.model.architecture).block_matrices * (config.optimizer.name == "muon")
