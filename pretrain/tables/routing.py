"""Which rows travel between which ranks, and when. It is all NumPy, and runs in the data loader's thread.

A rank tells each owner only which of that owner's rows it reads, so its work follows its own share of the batch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretrain.config.layout import shard_shifts
from pretrain.tables.exchange import ExchangePlan, Transfer
from pretrain.tables.selection import RowSelection, distinct


class Delivery(NamedTuple):
    """One rank's side of an all-to-all. A slice is the part of a row that one tensor-parallel rank reads."""

    # As an owner: the slices of the route's rows that the ranks read, rank after rank, and how many each reads.
    served: np.ndarray
    served_counts: list[int]
    # As a reader: how many rows each owner has. In a read, `order` takes what arrives to [tables × rows]. In a return,
    # it takes [tables × rows] to the order of their owners.
    order: np.ndarray
    owner_counts: list[int]


class Route(NamedTuple):
    # The distinct rows that any rank reads from this one, numbered as `TableUpdate` does.
    rows: np.ndarray
    # None if there is only one rank.
    delivery: Delivery | None


class Requests(NamedTuple):
    """Between one rank and each data rank of its own tensor rank."""

    # [data ranks, tables, waves]
    counts: np.ndarray
    # That many rows for each of those in turn, numbered within the owner's shard of the table.
    rows: np.ndarray

    def padded(self, most_rows: int) -> np.ndarray:
        """For each data rank, its counts and then its rows."""
        counts, rows = self.counts.reshape(len(self.counts), -1), np.zeros((len(self.counts), most_rows), np.int32)
        rows[np.arange(most_rows) < counts.sum(1, keepdims=True)] = self.rows
        return np.hstack([counts, rows], dtype=np.int32)

    @classmethod
    def unpadded(cls, padded: np.ndarray, counts_shape: tuple[int, ...]) -> "Requests":
        counts, rows = np.hsplit(padded.reshape(counts_shape[0], -1), [math.prod(counts_shape[1:])])
        is_asked = np.arange(rows.shape[1]) < counts.sum(1, keepdims=True)
        return cls(counts.reshape(counts_shape).astype(np.int64), rows[is_asked])


class _Runs(NamedTuple):
    """Runs of consecutive positions in a flat array. Both fields have the same shape."""

    starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def back_to_back(cls, counts: np.ndarray) -> "_Runs":
        return cls(np.cumsum(counts).reshape(counts.shape) - counts, counts)

    def part(self, tables: range, waves: slice) -> "_Runs":
        """Of runs that are shaped [ranks, tables, waves]."""
        return _Runs(*(field[:, tables.start : tables.stop, waves] for field in self))

    def positions(self) -> np.ndarray:
        """All of them, run after run."""
        counts = self.counts.ravel()
        jumps = self.starts.ravel() - (np.cumsum(counts) - counts)
        positions = np.repeat(jumps.astype(np.int32), counts)
        positions += np.arange(len(positions), dtype=np.int32)
        return positions


def own_shard(rank: int, tensor: int, data: int, shift: int) -> int:
    """Which shard of the whole table a rank owns. Unshifted, Megatron splits it first and ZeRO-3 splits each part."""
    data_rank, tensor_rank = divmod(rank, tensor)
    return (tensor_rank * data + data_rank + shift) % (tensor * data)


class Router:
    """A rank's number is its data rank × the tensor size + its tensor rank. Those of a data rank read the same rows."""

    def __init__(
        self, rank: int, tensor: int, data: int, shard_rows: int, tables: int, slices: int, groups: int
    ) -> None:
        self._tensor, self._ranks, self._shard_rows, self._slices = tensor, tensor * data, shard_rows, slices
        # The ranks that this one exchanges requests with.
        self.peers = slice(rank % tensor, None, tensor)
        shifts = shard_shifts(tables, self._ranks)
        # [ranks, tables]
        self._shards = np.array([[own_shard(n, tensor, data, shift) for shift in shifts] for n in range(self._ranks)])
        self._tables = range(tables)
        self._groups = [range(group[0], group[-1] + 1) for group in np.array_split(np.arange(tables), groups)]

    def requests(self, selection: RowSelection) -> Requests:
        """What this rank asks of its peers."""
        runs = _Runs(*(field[self.peers] for field in self._runs_by_owner(selection)))
        return Requests(runs.counts, (selection.row_ids.astype(np.int32) % self._shard_rows).take(runs.positions()))

    def plan(self, selection: RowSelection, asked: Requests) -> ExchangePlan:
        """`asked` is what the peers ask of this rank."""
        wanted, received = self._runs_by_owner(selection), _Runs.back_to_back(asked.counts)

        def transfer(tables: range, rows: slice, micro_batch: int, waves: slice, is_read: bool) -> Transfer:
            served, delivery = self._asked_rows(asked.rows, received.part(tables, waves), tables), None
            if self._ranks > 1:
                served, places = distinct(served)
                own = wanted.part(tables, waves)
                order = _arrival_order(own) if is_read else _departure_order(own, len(selection.row_ids))
                slices, counts = self._served_slices(places, received.part(tables, waves).counts.sum((1, 2)))
                delivery = Delivery(slices, counts, order, own.counts.sum((1, 2)).tolist())
            return Transfer(tables, rows, micro_batch, Route(served, delivery))

        # Only the first wave is awaited layer by layer.
        reads = [
            transfer(tables, rows, micro_batch, slice(wave, wave + 1), is_read=True)
            for wave, (micro_batch, rows) in enumerate(selection.waves.items())
            for tables in ([self._tables] if wave else self._groups)
        ]
        returns = [transfer(tables, slice(None), 0, slice(None), is_read=False) for tables in self._groups]
        return ExchangePlan(reads, returns)

    def _runs_by_owner(self, selection: RowSelection) -> _Runs:
        """[ranks, tables, waves] of the selection's rows. A wave is sorted, so each shard's part of it is one run."""
        edges = np.arange(self._ranks + 1) * self._shard_rows
        waves = selection.waves.values()
        bounds = np.stack([rows.start + np.searchsorted(selection.row_ids[rows], edges) for rows in waves], axis=1)
        return _Runs(bounds[self._shards], np.diff(bounds, axis=0)[self._shards])

    def _asked_rows(self, rows: np.ndarray, runs: _Runs, tables: range) -> np.ndarray:
        """Numbered as `TableUpdate` does."""
        first_rows = np.broadcast_to(np.array(tables)[:, None] * self._shard_rows, runs.counts.shape)
        numbered = np.repeat(first_rows.ravel(), runs.counts.ravel())
        numbered += rows.take(runs.positions())
        return numbered

    def _served_slices(self, places: np.ndarray, counts: Sequence[int]) -> tuple[np.ndarray, list[int]]:
        """Each data rank's rows go to all of its tensor ranks."""
        by_reader = np.split(places * self._slices, np.cumsum(counts)[:-1])
        own_slices = [rank * self._slices // self._tensor for rank in range(self._tensor)]
        served = [rows + offset if offset else rows for rows in by_reader for offset in own_slices]
        return np.concatenate(served), [len(rows) for rows in served]


def _arrival_order(wave: _Runs) -> np.ndarray:
    """For [tables × rows], where each is among what arrives, owner after owner."""
    arrived = _Runs.back_to_back(wave.counts)
    by_row = np.argsort(wave.starts, axis=0)
    return _Runs(*(np.take_along_axis(field, by_row, axis=0).swapaxes(0, 1) for field in arrived)).positions()


def _departure_order(runs: _Runs, rows: int) -> np.ndarray:
    tables = np.arange(runs.counts.shape[1])[:, None]
    return _Runs(runs.starts + tables * rows, runs.counts).positions()
