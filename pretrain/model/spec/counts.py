"""Parameter counts, by arithmetic."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from pretrain.model.spec.architecture import Architecture


class ParameterCount(NamedTuple):
    # 0 if the input embedding is tied to the output projection.
    embedding: int
    head: int
    block_matrices: int
    # Norm weights and learned mixes.
    vectors: int
    tables: int
    # The matrices of the largest block.
    largest_block: int
    # The routed experts, which are among the blocks' matrices.
    experts: int

    @property
    def matrices(self) -> int:
        return self.block_matrices + self.head

    @property
    def dense(self) -> int:
        return self.embedding + self.matrices + self.vectors

    @property
    def total(self) -> int:
        return self.dense + self.tables


def block_matrix_shapes(arch: Architecture) -> list[tuple[int, int]]:
    """Of all layers. A stack of matrices counts as each of them."""
    stacks = [weight.shape for block in arch.blocks for weight in block.weights if weight.is_matrix]
    return [(rows, columns) for *stack, rows, columns in stacks for _ in range(math.prod(stack))]


def active_parameters(arch: Architecture) -> int:
    """Of those outside the tables, all but the experts that a token does not take."""
    count = count_parameters(arch)
    return count.dense - count.experts + count.experts * (arch.experts_per_token or 1) // (arch.num_experts or 1)


def count_parameters(arch: Architecture) -> ParameterCount:
    return _counted(arch, arch.loaded_parts)


@functools.lru_cache(maxsize=256)
def _counted(arch: Architecture, _: tuple[object, ...]) -> ParameterCount:
    matrices, largest, experts, vectors = 0, 0, 0, sum(weight.size for weight in arch.blocks[0].residual.weights)
    for block, count in Counter(arch.blocks).items():
        trained = [weight for weight in block.weights if not weight.role.is_buffer]
        in_block = sum(weight.size for weight in trained if weight.is_matrix)
        matrices, largest = matrices + count * in_block, max(largest, in_block)
        experts += count * sum(weight.size for weight in trained if weight.role.is_expert)
        vectors += count * sum(weight.size for weight in trained if not weight.is_matrix)
    head = arch.vocab_size * arch.hidden_size
    tables = sum(tables.parameters for tables in arch.table_sets)
    return ParameterCount(0 if arch.tie_embeddings else head, head, matrices, vectors, tables, largest, experts)
