"""What training needs to know about a weight. A part states it with the weight."""

from dataclasses import dataclass
from enum import Enum, auto


class OptimizerGroup(Enum):
    """The optimizer's config gives each group its learning rate and weight decay."""

    BLOCK_MATRIX = auto()
    INPUT_EMBEDDING = auto()
    LM_HEAD = auto()
    TABLE = auto()
    VECTOR = auto()


class SumOver(Enum):
    """Which tensor-parallel ranks sum the gradient. The data-parallel ranks always reduce it as well."""

    # The weight is split between the ranks, or each rank computes its whole gradient.
    NONE = auto()
    # With fewer KV heads than ranks, several ranks hold one KV head, and each sees only its own query heads.
    KV_REPLICAS = auto()
    # All heads share the weight, and each rank sees only its own heads.
    ALL = auto()
    # The weight acts on the residual stream, of which sequence parallelism gives each rank only some tokens.
    SEQUENCE = auto()


@dataclass(frozen=True)
class Role:
    optimizer_group: OptimizerGroup
    # A table is read by row and has its own engine. Every other weight is dense.
    is_table: bool = False
    # A constant, or None for random values from N(0, 0.02²).
    initial_value: float | None = None
    sum_over: SumOver = SumOver.NONE
    # In place of those: constants along the last axis.
    initial_row: tuple[float, ...] | None = None
    # It starts as its part's constructor leaves it, whatever `initial_value` says.
    starts_as_built: bool = False
    # It is saved and exported, but has no gradient.
    is_buffer: bool = False
    # It has a matrix for each expert, and each rank holds only some of them.
    is_expert: bool = False


MATRIX = Role(OptimizerGroup.BLOCK_MATRIX)
KV_MATRIX = Role(OptimizerGroup.BLOCK_MATRIX, sum_over=SumOver.KV_REPLICAS)
INPUT_EMBEDDING = Role(OptimizerGroup.INPUT_EMBEDDING)
LM_HEAD = Role(OptimizerGroup.LM_HEAD)
TABLE = Role(OptimizerGroup.TABLE, is_table=True)
ZERO_TABLE = Role(OptimizerGroup.TABLE, is_table=True, initial_value=0.0)
# Every tensor rank has all of it, and applies it to the residual stream.
STREAM_MATRIX = Role(OptimizerGroup.BLOCK_MATRIX, sum_over=SumOver.SEQUENCE)


def vector(initial_value: float, sum_over: SumOver = SumOver.SEQUENCE) -> Role:
    return Role(OptimizerGroup.VECTOR, initial_value=initial_value, sum_over=sum_over)
