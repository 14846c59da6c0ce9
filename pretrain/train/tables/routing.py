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


class _Asked(NamedTuple):
    """The requests for this rank's rows, in the order of the rows."""

    # Numbered as `TableUpdate` does.
    rows: np.ndarray
    data_ranks: np.ndarray
    waves: np.ndarray

    def only(self, chosen: np.ndarray | slice) -> "_Asked":
        return _Asked(*(part[chosen] for part in self))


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

    def request(self, selection: RowSelection) -> np.ndarray:
        """The size of each wave, then the row IDs, padded to a length that is the same on every rank."""
        sizes = [rows.stop - rows.start for rows in selection.waves.values()]
        most = min(selection.inverse.size, self._shard_rows * self._data * self._tensor)
        return np.concatenate([sizes, selection.row_ids, np.zeros(most - len(selection.row_ids), int)]).astype(np.int32)

    def plan(self, selection: RowSelection, requests: np.ndarray) -> ExchangePlan:
        """`requests` has every data rank's. The tensor ranks of one data rank read the same rows."""
        asked = self._asked(requests, len(selection.waves)) if self._tensor * self._data > 1 else None

        def transfer(tables: range, rows: slice, micro_batch: int, wave: int | None) -> Transfer:
            own = asked if asked is None or wave is None else asked.only(asked.waves == wave)
            return Transfer(tables, rows, micro_batch, self._route(tables, selection.row_ids[rows], own))

        # Only the first wave is awaited layer by layer.
        reads = [
            transfer(tables, rows, micro_batch, wave)
            for wave, (micro_batch, rows) in enumerate(selection.waves.items())
            for tables in ([range(len(self._shifts))] if wave else self._groups)
        ]
        if len(selection.waves) == 1:
            return ExchangePlan(reads, reads)
        return ExchangePlan(reads, [transfer(tables, slice(None), 0, None) for tables in self._groups])

    def _asked(self, requests: np.ndarray, waves: int) -> _Asked:
        sizes, askers = requests[:, :waves], self._data * waves
        row_ids = np.concatenate(
            [own[waves : waves + count] for own, count in zip(requests, sizes.sum(1), strict=True)]
        )
        # One number for each request, since sorting values is far quicker than argsort.
        keys = np.sort(row_ids.astype(np.int64) * askers + np.repeat(np.arange(askers), sizes.ravel()))
        span = self._shard_rows * askers
        own = [
            keys[slice(*np.searchsorted(keys, [shard * span, (shard + 1) * span]))] + (table - shard) * span
            for table, shard in enumerate(self._own_shards)
        ]
        rows, asker = np.divmod(np.concatenate(own), askers)
        return _Asked(rows, *np.divmod(asker.astype(np.uint16), waves))

    def _route(self, tables: range, row_ids: np.ndarray, asked: _Asked | None) -> Route:
        tensor, data, shard_rows, numbers = self._tensor, self._data, self._shard_rows, np.array(tables)
        if asked is None:
            return Route((numbers[:, None] * shard_rows + row_ids).ravel(), None)

        asked = asked.only(slice(*np.searchsorted(asked.rows, [tables.start * shard_rows, tables.stop * shard_rows])))
        is_first = np.diff(asked.rows, prepend=-1) > 0
        place = (np.cumsum(is_first) - 1)[np.argsort(asked.data_ranks, kind="stable")] * self._slices
        by_reader = np.split(place, np.cumsum(np.bincount(asked.data_ranks, minlength=data))[:-1])
        served = [rows + own for rows in by_reader for own in np.arange(tensor) * self._slices // tensor]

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
        return Route(asked.rows[is_first], delivery)
