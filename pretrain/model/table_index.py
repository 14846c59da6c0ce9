"""A table's index: the rule that maps tokens to the table's rows. Training and inference both go through it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .architecture import Architecture


class TableIndex(Protocol):
    """An index is hashable, and equal indexes give equal rows, so their work on a batch can be shared."""

    @property
    def num_rows(self) -> int: ...

    def row_ids(self, token_ids: Tensor) -> Tensor:
        """The row that each position reads. Both tensors are [..., tokens]."""


@dataclass(frozen=True)
class TokenIndex:
    """One row for each token of the vocabulary, as in the paper."""

    num_rows: int

    def row_ids(self, token_ids: Tensor) -> Tensor:
        return token_ids


def table_index(arch: Architecture) -> TableIndex:
    return TokenIndex(arch.vocab_size)
