"""Reads a checkpoint's weights and moments, with any idle table rows caught up."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from pretrain.checkpoint.idle_rows import AdamConstants, UpdateHistory
from pretrain.checkpoint.slices import KINDS, TensorSlice
from pretrain.checkpoint.tensors import TensorReader

# A run that updates only touched rows stores these too.
LAST_UPDATE, HISTORY, ADAM_CONSTANTS = "last_update", "table_history/updates", "table_history/adam"
# In elements. It bounds the float64 temporaries.
CATCH_UP_CHUNK = 2**20


def history_slices(history: UpdateHistory) -> Iterator[TensorSlice]:
    for key, values in ((HISTORY, history.table), (ADAM_CONSTANTS, history.adam)):
        tensor = torch.tensor(values, dtype=torch.float64)
        yield TensorSlice(key, tuple(tensor.shape), (0,) * tensor.dim(), tensor)


class StateSource(Protocol):
    history: UpdateHistory | None

    def fill(self, slices: Sequence[TensorSlice]) -> None: ...

    def fill_as_stored(self, slices: Sequence[TensorSlice]) -> None:
        """Without catching idle rows up."""


class UntrainedState(StateSource):
    history = None

    def fill(self, slices: Sequence[TensorSlice]) -> None:
        for part in slices:
            part.values.zero_()

    fill_as_stored = fill


class StateReader(StateSource):
    """It gives the state that a dense update would have stored. `stored` gives the tensors as they are on disk."""

    def __init__(self, folder: Path) -> None:
        self.stored = TensorReader(folder)
        self._shapes = self.stored.shapes()
        # The key, first row and values of the rest of the stored slice that `rows` last read part of.
        self._ahead = "", 0, torch.empty(0)
        self.history = None
        if HISTORY in self._shapes:
            adam = AdamConstants(*self.stored.whole(ADAM_CONSTANTS).tolist())
            self.history = UpdateHistory(adam, self.stored.whole(HISTORY).numpy())

    def fill_as_stored(self, slices: Sequence[TensorSlice]) -> None:
        self.stored.fill(slices)

    def state_keys(self) -> list[str]:
        return [key for key in self._shapes if key.partition("/")[0] in KINDS]

    def whole(self, key: str) -> Tensor:
        return self.rows(key, slice(None))

    def rows(self, key: str, rows: slice) -> Tensor:
        """torch reads a stored slice only whole, so what is left of it is kept for the next call."""
        (start, stop, _), (ahead_key, ahead_start, ahead) = rows.indices(self._shapes[key][0]), self._ahead
        known = ahead if (ahead_key, ahead_start) == (key, start) else ahead[:0]
        if len(known) < stop - start:
            read = self._read(key, start + len(known), self.stored.stored_end(key, stop - 1))
            known = torch.cat([known, read]) if len(known) else read
        if ahead_key == key or len(known) > stop - start:
            self._ahead = key, stop, known[stop - start :]
        return known[: stop - start]

    def _read(self, key: str, start: int, stop: int) -> Tensor:
        shape = self._shapes[key]
        values = torch.empty(stop - start, *shape[1:], dtype=torch.float32)
        self.fill([TensorSlice(key, shape, (start, *(0 for _ in shape[1:])), values)])
        return values

    def fill(self, slices: Sequence[TensorSlice]) -> None:
        """A table's slices must consist of whole rows."""
        self.stored.fill([part for part in slices if not self._has_idle_rows(part)])
        for part in filter(self._has_idle_rows, slices):
            for piece in self._by_stored_slice(part):
                self._fill_caught_up(piece)

    def _by_stored_slice(self, part: TensorSlice) -> Iterator[TensorSlice]:
        while len(part.values):
            top, left = part.offset
            count = self.stored.stored_end(part.key, top) - top
            yield part._replace(values=part.values[:count])
            part = part._replace(offset=(top + count, left), values=part.values[count:])

    def _has_idle_rows(self, part: TensorSlice) -> bool:
        return f"{LAST_UPDATE}/{part.key.partition('/')[2]}" in self._shapes

    def _fill_caught_up(self, part: TensorSlice) -> None:
        assert self.history is not None
        (wanted, _, name), (rows, width) = part.key.partition("/"), part.values.shape
        needed = KINDS if wanted == "weights" and f"exp_avg/{name}" in self._shapes else [wanted]
        state = {kind: torch.empty(rows, width) for kind in needed}
        last_update = torch.empty(rows, dtype=torch.int32)
        self.stored.fill(
            [
                *(part._replace(key=f"{kind}/{name}", values=values) for kind, values in state.items()),
                TensorSlice(f"{LAST_UPDATE}/{name}", part.whole[:1], part.offset[:1], last_update),
            ]
        )
        step = math.ceil(CATCH_UP_CHUNK / width)
        for start in range(0, rows, step):
            chunk = slice(start, start + step)
            stale = {kind: values[chunk] for kind, values in state.items()}
            part.values[chunk] = self.history.catch_up(wanted, stale, last_update[chunk])
