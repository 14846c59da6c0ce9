"""Lets a save read host tables as they were at one step, while later steps change them.

A row's old state is put aside before its first change. The writer copies a block, and then puts those rows back in it.
"""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pretrain.checkpoint.slices import TensorSlice, in_blocks
from pretrain.config.layout import snapshot_bytes


class Snapshot:
    def __init__(self, matrices: Sequence[Sequence[Tensor]], last_update: Tensor, updates: int) -> None:
        """`matrices` has, for each table, all that holds a value or more for each of its rows."""
        self._matrices, self._last_update, self._updates = matrices, last_update.numpy(), updates
        self._room = snapshot_bytes(sum(matrix.nbytes for of_table in matrices for matrix in of_table))
        # By each matrix's address: some of its rows, and their old values.
        self._kept: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {
            matrix.data_ptr(): [] for of_table in matrices for matrix in of_table
        }
        self._released = threading.Event()

    def before_changing(self, rows: np.ndarray) -> None:
        """For the thread that updates. Once the old rows would fill their room, it waits for the save instead."""
        if self._released.is_set():
            return
        tables, within = np.divmod(rows[self._last_update.ravel()[rows] <= self._updates], self._last_update.shape[1])
        self._room -= len(within) * (within.itemsize + sum(matrix[0].nbytes for matrix in self._matrices[0]))
        if self._room < 0:
            self._released.wait()
            return
        for table in np.unique(tables):
            own = within[tables == table]
            for matrix in self._matrices[table]:
                self._kept[matrix.data_ptr()].append((own, matrix.numpy()[own]))

    def blocks(self, slices: Iterable[TensorSlice]) -> Iterator[TensorSlice]:
        """Of slices that begin where a matrix does."""
        for part in slices:
            for block in in_blocks(part):
                first_row = block.offset[0] - part.offset[0]
                yield block._replace(
                    read=functools.partial(self._as_it_was, part.values.data_ptr(), first_row, block.values)
                )

    def release(self) -> None:
        self._released.set()
        for entries in self._kept.values():
            entries.clear()

    def _as_it_was(self, matrix: int, first_row: int, live: Tensor) -> Tensor:
        # Any row that changes during this copy was put aside before, and so is listed by the time that it ends.
        block = live.numpy().copy()
        for rows, values in list(self._kept[matrix]):
            inside = (rows >= first_row) & (rows < first_row + len(block))
            block[rows[inside] - first_row] = values[inside]
        return torch.from_numpy(block)
