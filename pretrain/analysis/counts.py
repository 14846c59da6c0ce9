"""Parameter counts, by arithmetic."""

from typing import NamedTuple

from pretrain.model.architecture import Architecture


class ParameterCount(NamedTuple):
    embedding: int
    # The matrices that every token is multiplied by, the output projection included.
    matrices: int
    # Norm weights and learned mixes.
    vectors: int
    tables: int

    @property
    def dense(self) -> int:
        return self.embedding + self.matrices + self.vectors

    @property
    def total(self) -> int:
        return self.dense + self.tables


def count_parameters(arch: Architecture) -> ParameterCount:
    hidden, layers, tables = arch.hidden_size, arch.num_layers, len(arch.table_layers)
    projected_values = sum(arch.value_source_of(layer) == "projection" for layer in range(layers))
    block = hidden * (hidden * (2 + arch.gate) + arch.kv_size + 3 * arch.intermediate_size)
    sublayer_vectors = (2 * layers + 1) * hidden * (2 if arch.residual == "attnres" else 1)
    memory_vectors = tables * (arch.head_dim * arch.memory_norm + arch.mix_size)
    return ParameterCount(
        embedding=arch.vocab_size * hidden,
        matrices=layers * block + projected_values * hidden * arch.kv_size + arch.vocab_size * hidden,
        vectors=sublayer_vectors + layers * 2 * arch.head_dim * arch.qk_norm + memory_vectors,
        tables=tables * arch.vocab_size * arch.kv_size,
    )
