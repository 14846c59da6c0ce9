"""Reads a checkpoint's weights and moments, with any idle table rows caught up."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pretrain.checkpoint.idle_rows import AdamConstants, UpdateHistory
from pretrain.checkpoint.slices import KINDS, TensorSlice, in_blocks
from pretrain.checkpoint.tensors import TensorReader

# A run that updates only touched rows stores these too.
LAST_UPDATE, HISTORY, ADAM_CONSTANTS = "last_update", "table_history/updates", "table_history/adam"
# In elements. It bounds the float64 temporaries.
CATCH_UP_CHUNK = 2**20


def history_slices(history: UpdateHistory) -> Iterator[TensorSlice]:
    for key, values in ((HISTORY, history.table), (ADAM_CONSTANTS, history.adam)):
        tensor = torch.tensor(values, dtype=torch.float64)
        yield TensorSlice(key, tuple(tensor.shape), (0,) * tensor.dim(), tensor)


class StateReader:
    """It gives the state that a dense update would have stored. `stored` gives the tensors as they are on disk."""

    def __init__(self, folder: Path) -> None:
        self.stored = TensorReader(folder)
        self._shapes = self.stored.shapes()
        self.history = None
        if HISTORY in self._shapes:
            adam = AdamConstants(*self.stored.whole(ADAM_CONSTANTS).tolist())
            self.history = UpdateHistory(adam, self.stored.whole(HISTORY).numpy())

    def state_keys(self) -> list[str]:
        return [key for key in self._shapes if key.partition("/")[0] in KINDS]

    def whole(self, key: str) -> Tensor:
        return self.rows(key, slice(None))

    def rows(self, key: str, rows: slice) -> Tensor:
        shape = self._shapes[key]
        start, stop, _ = rows.indices(shape[0])
        values = torch.empty(stop - start, *shape[1:], dtype=torch.float32)
        self.fill([TensorSlice(key, shape, (start, *(0 for _ in shape[1:])), values)])
        return values

    def fill(self, slices: Sequence[TensorSlice]) -> None:
        """A table's slices must consist of whole rows."""
        self.stored.fill([part for part in slices if not self._has_idle_rows(part)])
        for part in filter(self._has_idle_rows, slices):
            for block in in_blocks(part):
                self._fill_caught_up(block)

    def _has_idle_rows(self, part: TensorSlice) -> bool:
        return f"{LAST_UPDATE}/{part.key.partition('/')[2]}" in self._shapes

    def _fill_caught_up(self, part: TensorSlice) -> None:
        assert self.history is not None
        (wanted, _, name), (rows, width) = part.key.partition("/"), part.values.shape
        state = {kind: torch.empty(rows, width) for kind in (KINDS if wanted == "weights" else [wanted])}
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
