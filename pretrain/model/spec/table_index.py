"""A table's index: the rule that maps tokens to the table's rows. Training and inference both go through it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # runs are sized from this file without importing torch
    from torch import Tensor

BUILT_IN_INDEX = "hash"
WORD = 2**32 - 1
# Odd, and below 2³¹, so that no product with a 32-bit state overflows int64.
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


class TableIndex(Protocol):
    """An index is hashable, and equal indexes give equal rows, so their work on a batch can be shared."""

    @property
    def num_rows(self) -> int: ...

    @property
    def read_orders(self) -> tuple[int, ...]:
        """For each row that a position reads, how many of the last tokens decide it."""

    def row_ids(self, recent: "Tensor") -> "Tensor":
        """[..., tokens, reads]. `recent[..., k]` is the token k places back, or -1 where there is none."""


@dataclass(frozen=True)
class TokenIndex:
    """One row for each token of the vocabulary, as in the paper."""

    num_rows: int
    read_orders = (1,)

    def row_ids(self, recent: "Tensor") -> "Tensor":
        return recent[..., :1]


@dataclass(frozen=True)
class NgramIndex:
    """Each read hashes the last few tokens into a block of rows of its own. The hash is part of the stored format."""

    read_orders: tuple[int, ...]
    block_rows: int
    # The seed of the first read's hash. Each further read takes the next one.
    first_seed: int = 0

    @property
    def num_rows(self) -> int:
        return len(self.read_orders) * self.block_rows

    def row_ids(self, recent: "Tensor") -> "Tensor":
        recent = recent.long()
        orders, reads = recent.new_tensor(self.read_orders), recent.new_tensor(range(len(self.read_orders)))
        state = _scrambled(reads + self.first_seed + 1)
        for back in range(max(self.read_orders)):
            state = _scrambled(state ^ (recent[..., back, None] + 1)).where(orders > back, state)
        return state % self.block_rows + reads * self.block_rows


@dataclass(frozen=True)
class PluginIndex:
    """A plugin's function takes the place of the hash."""

    read_orders: tuple[int, ...]
    block_rows: int
    # None if the plugin is not loaded, which is enough for counting rows.
    row_of: "Callable[[Tensor], Tensor] | None"

    @property
    def num_rows(self) -> int:
        return len(self.read_orders) * self.block_rows

    def row_ids(self, recent: "Tensor") -> "Tensor":
        if self.row_of is None:
            raise ValueError("This model's ngram_index is not built in, and its plugin has not been loaded.")
        row_ids = recent.long().new_empty(*recent.shape[:-1], len(self.read_orders))
        for read, order in enumerate(self.read_orders):
            # A copy, so that a function that works in place cannot change the tokens.
            rows = self.row_of(recent[..., :order].long().clone()).long() % self.block_rows
            row_ids[..., read] = rows + read * self.block_rows
        return row_ids


def _scrambled(state: "Tensor") -> "Tensor":
    """A permutation of the 32-bit integers. It never overflows, so every device computes the same."""
    for multiplier in MULTIPLIERS:
        state = (state ^ (state >> 15)) * multiplier & WORD
    return state ^ (state >> 15)
