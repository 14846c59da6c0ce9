"""Which rows travel between which ranks, and when. It is all NumPy, and runs in the data loader's thread."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretrain.train.tables.exchange import ExchangePlan, Transfer
from pretrain.train.tables.selection import RowSelection

# The tables travel in this many groups of consecutive layers. More would shorten the waits at both ends of a step, at
# the cost of more collectives.
TABLE_GROUPS = 4


class Delivery(NamedTuple):
    """One rank's side of an all-to-all. A slice is the part of a row that one tensor-parallel rank reads."""

    # As an owner: the slices of the route's rows that the ranks read, rank after rank, and how many each reads.
    served: np.ndarray
    served_counts: list[int]
    # As a reader: the permutation that orders [tables × rows] by owner, its inverse, and how many each owner has.
    by_owner: np.ndarray
    by_table: np.ndarray
    owner_counts: list[int]


class Route(NamedTuple):
    # The distinct rows that any rank reads from this one, numbered as `TableUpdate` does.
    rows: np.ndarray
    # None if there is only one rank.
    delivery: Delivery | None


def shard_shifts(tables: int, data_ranks: int) -> list[int]:
    """Gives each table's first shard to a different rank. It holds the frequent low IDs, which every rank asks for."""
    stride = max(data_ranks // tables, 1)
    return [number * stride % data_ranks for number in range(tables)]


class Router:
    """A rank's number is its data rank × the tensor size + its tensor rank."""

    def __init__(self, rank: int, tensor: int, data: int, shard_rows: int, shifts: Sequence[int], slices: int) -> None:
        self._tensor, self._data, self._shard_rows, self._slices = tensor, data, shard_rows, slices
        self._shifts = np.array(shifts)
        data_rank, tensor_rank = divmod(rank, tensor)
        self._own_shards = tensor_rank * data + (data_rank + self._shifts) % data
        groups = np.array_split(np.arange(len(shifts)), min(TABLE_GROUPS, len(shifts)))
        self._groups = [range(group[0], group[-1] + 1) for group in groups]

    def requests(self, selection: RowSelection) -> np.ndarray:
        """[2, rows of the padded table]: whether the first micro-batch reads a row, and whether only later ones do."""
        marks = np.zeros((2, self._shard_rows * self._data * self._tensor), bool)
        first, later = np.split(selection.row_ids, [selection.first_count])
        marks[0, first] = marks[1, later] = True
        return marks

    def plan(self, selection: RowSelection, requests: np.ndarray) -> ExchangePlan:
        """`requests` has every data rank's. The tensor ranks of one data rank read the same rows."""

        def transfer(tables: range, rows: slice, micro_batch: int, requested: np.ndarray) -> Transfer:
            return Transfer(tables, rows, micro_batch, self._route(tables, selection.row_ids[rows], requested))

        reads = [transfer(tables, slice(selection.first_count), 0, requests[:, 0]) for tables in self._groups]
        if len(selection.inverse) == 1:
            return ExchangePlan(reads, reads)
        reads.append(transfer(range(len(self._shifts)), slice(selection.first_count, None), 1, requests[:, 1]))
        requested = requests[:, 0] | requests[:, 1]
        return ExchangePlan(reads, [transfer(tables, slice(None), 0, requested) for tables in self._groups])

    def _route(self, tables: range, row_ids: np.ndarray, requested: np.ndarray) -> Route:
        tensor, data, shard_rows, numbers = self._tensor, self._data, self._shard_rows, np.array(tables)
        if tensor * data == 1:
            return Route((numbers[:, None] * shard_rows + row_ids).ravel(), None)

        asked = requested.reshape(data, -1, shard_rows)[:, self._own_shards[numbers]].reshape(data, -1)
        is_read = asked.any(axis=0)
        place = (np.cumsum(is_read) - 1) * self._slices
        slice_of = np.arange(tensor) * self._slices // tensor
        served = [rows + own for rows in (place[marks] for marks in asked) for own in slice_of]

        # An owner sends table after table, each in the order of its row IDs.
        by_id = np.argsort(row_ids)
        tensor_rank, shard = np.divmod(row_ids[by_id] // shard_rows, data)
        owners = ((shard - self._shifts[numbers, None]) % data * tensor + tensor_rank).ravel()
        positions = (np.arange(len(tables))[:, None] * len(row_ids) + by_id).ravel()
        # NumPy sorts 16-bit keys in linear time.
        by_owner = positions[np.argsort(owners.astype(np.uint16), kind="stable")]
        by_table = np.empty_like(by_owner)
        by_table[by_owner] = np.arange(len(by_owner))
        owner_counts = np.bincount(owners, minlength=tensor * data).tolist()
        delivery = Delivery(np.concatenate(served), list(map(len, served)), by_owner, by_table, owner_counts)
        return Route(tables.start * shard_rows + np.flatnonzero(is_read), delivery)
