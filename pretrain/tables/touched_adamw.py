"""AdamW or its row-wise form on the host. It touches only the rows with a gradient, and gives the dense result."""

import ctypes
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pretrain.checkpoint.idle_rows import CLOSED_FORM_MARGIN, AdamConstants, UpdateHistory
from pretrain.checkpoint.slices import KINDS
from pretrain.runtime.toolchain import build_library

NEGLIGIBLE = 1e-20
# Far more than a run has, to bound the powers of a beta that is nearly 1.
MAX_UPDATES = 2**24


class _Pass(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in (*KINDS, "last_update", "gradients", "history", "powers")),
        *((name, ctypes.c_int64) for name in ("shard_rows", "width", "updates", "horizon", "threads", "last_power")),
        *((name, ctypes.c_double) for name in ("beta1", "beta2", "eps", "margin", "gradient_scale")),
    ]


@functools.cache
def _kernel() -> ctypes.CDLL:
    """ctypes releases the GIL during a call, so the pass does not hold up the thread that feeds the GPU."""
    library, pointer, integer = build_library(Path(__file__).with_suffix(".cpp")), ctypes.c_void_p, ctypes.c_int64
    library.visit_rows.argtypes = [ctypes.POINTER(_Pass), pointer, pointer, integer, pointer, integer]
    library.visit_rows.restype = None
    library.note_gradients.argtypes = [pointer, pointer, integer, pointer, integer]
    library.note_gradients.restype = None
    return library


def _powers(constants: AdamConstants) -> np.ndarray:
    """[exponent, beta], until both are negligible. Subnormal numbers would slow the kernel."""
    count = math.ceil(math.log(NEGLIGIBLE) / math.log(max(constants.beta1, constants.beta2, NEGLIGIBLE))) + 2
    powers = np.array(constants[:2]) ** np.arange(min(count, MAX_UPDATES))[:, None]
    return np.where(powers < NEGLIGIBLE, 0, powers).astype(np.float32)


class TouchedAdamW:
    """Rows are numbered through all of the tables' shards. It is for one thread at a time."""

    def __init__(self, state: Mapping[str, Sequence[Tensor]], history: UpdateHistory, threads: int) -> None:
        """For each of KINDS, `state` has every table's contiguous fp32 [rows, width] matrix, all up to date.

        Without `exp_avg` the rule is the row-wise one, and `exp_avg_sq` is [rows, 1].
        """
        self._state, self._threads, self._kernel = state, threads, _kernel()
        self.shard_rows, self.width = state["weights"][0].shape
        self._addresses = {kind: np.array([matrix.data_ptr() for matrix in state[kind]], np.uintp) for kind in state}
        self._powers = _powers(history.adam)
        self.last_update = torch.empty(len(state["weights"]), self.shard_rows, dtype=torch.int32)
        self._gradient_addresses = np.zeros(self.last_update.numel(), np.uintp)
        self._pending: Sequence[tuple[np.ndarray, Tensor]] = ()
        self._gradient_scale = 1.0
        self.restart(history)

    def restart(self, history: UpdateHistory) -> None:
        """Takes every row to be up to date with `history`, unless `last_update` is filled in afterwards."""
        self.history = self._previous_history = history
        self.last_update.fill_(history.updates)

    def step(
        self, gradients: Sequence[tuple[np.ndarray, Tensor]], lr: float, weight_decay: float, scale: float
    ) -> None:
        """Takes distinct rows with their gradients. Each row is updated when it is next read, or by `flush`."""
        self.flush()
        self._previous_history, self.history = self.history, self.history.extended(lr, weight_decay)
        self._pending, self._gradient_scale = gradients, scale
        for rows, gradient in gradients:
            assert gradient.shape == (len(rows), self.width) and gradient.dtype == torch.float32
            assert gradient.is_cpu and gradient.is_contiguous()
            rows, addresses = self._checked(rows), self._gradient_addresses.ctypes.data
            self._kernel.note_gradients(addresses, rows.ctypes.data, len(rows), gradient.data_ptr(), self.width)

    def read(self, rows: np.ndarray, out: Tensor) -> Tensor:
        """The current values of distinct rows. An idle row's state stays as it is, so reading never changes a run."""
        assert out.shape == (len(rows), self.width) and out.dtype in (torch.float32, torch.bfloat16)
        self._visit(rows, out)
        return out

    def flush(self) -> None:
        """Applies what is left of the last step."""
        for rows, _ in self._pending:
            self._visit(rows, None)
        self._pending = ()

    def _checked(self, rows: np.ndarray) -> np.ndarray:
        assert not len(rows) or 0 <= rows.min() <= rows.max() < len(self._gradient_addresses)
        return np.ascontiguousarray(rows, np.int64)

    def _visit(self, rows: np.ndarray, out: Tensor | None) -> None:
        rows, history = self._checked(rows), self.history
        settings = _Pass(
            **{kind: addresses.ctypes.data for kind, addresses in self._addresses.items()},
            last_update=self.last_update.data_ptr(),
            gradients=self._gradient_addresses.ctypes.data,
            history=history.table.ctypes.data,
            powers=self._powers.ctypes.data,
            last_power=len(self._powers) - 1,
            shard_rows=self.shard_rows,
            width=self.width,
            updates=history.updates,
            horizon=history.adam.horizon,
            threads=self._threads,
            **history.adam._asdict(),
            margin=CLOSED_FORM_MARGIN,
            gradient_scale=self._gradient_scale,
        )
        address, bf16 = (None, False) if out is None else (out.data_ptr(), out.dtype == torch.bfloat16)
        previous = self._previous_history.table.ctypes.data
        self._kernel.visit_rows(settings, previous, rows.ctypes.data, len(rows), address, bf16)
