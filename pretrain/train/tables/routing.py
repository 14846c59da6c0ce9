"""Which rows travel between which ranks, and when. It is all NumPy, and runs in the data loader's thread."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretrain.config.layout import TABLE_GROUPS
from pretrain.train.tables.exchange import ExchangePlan, Transfer
from pretrain.train.tables.selection import RowSelection

GOLDEN_RATIO = (1 + 5**0.5) / 2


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


def shard_shifts(tables: int, ranks: int) -> list[int]:
    """Gives each table's first shard to a different rank. It holds the frequent low IDs, which every rank asks for.

    Steps of the golden ratio keep the shifts far apart within any group of consecutive tables too.
    """
    places = np.argsort(np.argsort(np.arange(tables) * GOLDEN_RATIO % 1))
    return (places * ranks // tables).tolist()


def own_shard(rank: int, tensor: int, data: int, shift: int) -> int:
    """Which shard of the whole table a rank owns. Unshifted, Megatron splits it first and ZeRO-3 splits each part."""
    data_rank, tensor_rank = divmod(rank, tensor)
    return (tensor_rank * data + data_rank + shift) % (tensor * data)


class Router:
    """A rank's number is its data rank × the tensor size + its tensor rank."""

    def __init__(self, rank: int, tensor: int, data: int, shard_rows: int, shifts: Sequence[int], slices: int) -> None:
        self._tensor, self._data, self._shard_rows, self._slices = tensor, data, shard_rows, slices
        self._shifts = np.array(shifts)
        self._own_shards = np.array([own_shard(rank, tensor, data, shift) for shift in shifts])
        groups = np.array_split(np.arange(len(shifts)), min(TABLE_GROUPS, len(shifts)))
        self._groups = [range(group[0], group[-1] + 1) for group in groups]

    def requests(self, selection: RowSelection) -> np.ndarray:
        """[waves, rows of the padded table], true where a wave has a row."""
        marks = np.zeros((len(selection.waves), self._shard_rows * self._data * self._tensor), bool)
        for own, rows in zip(marks, selection.waves.values(), strict=True):
            own[selection.row_ids[rows]] = True
        return marks

    def plan(self, selection: RowSelection, requests: np.ndarray) -> ExchangePlan:
        """`requests` has every data rank's. The tensor ranks of one data rank read the same rows."""

        def transfer(tables: range, rows: slice, micro_batch: int, requested: np.ndarray) -> Transfer:
            return Transfer(tables, rows, micro_batch, self._route(tables, selection.row_ids[rows], requested))

        # Only the first wave is awaited layer by layer.
        reads = [
            transfer(tables, rows, micro_batch, requests[:, wave])
            for wave, (micro_batch, rows) in enumerate(selection.waves.items())
            for tables in ([range(len(self._shifts))] if wave else self._groups)
        ]
        if len(selection.waves) == 1:
            return ExchangePlan(reads, reads)
        requested = np.logical_or.reduce(requests, axis=1)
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
        unshifted = (row_ids[by_id] // shard_rows - self._shifts[numbers, None]) % (tensor * data)
        owners = (unshifted % data * tensor + unshifted // data).ravel()
        positions = (np.arange(len(tables))[:, None] * len(row_ids) + by_id).ravel()
        # NumPy sorts 16-bit keys in linear time.
        by_owner = positions[np.argsort(owners.astype(np.uint16), kind="stable")]
        by_table = np.empty_like(by_owner)
        by_table[by_owner] = np.arange(len(by_owner))
        owner_counts = np.bincount(owners, minlength=tensor * data).tolist()
        delivery = Delivery(np.concatenate(served), list(map(len, served)), by_owner, by_table, owner_counts)
        return Route(tables.start * shard_rows + np.flatnonzero(is_read), delivery)
