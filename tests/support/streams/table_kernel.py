"""Tells the checker what the touched update's C++ kernel does through raw addresses."""

import ctypes
import types

import numpy as np

from pretrain.checkpoint.slices import KINDS
from pretrain.tables import touched_adamw


def watch_table_kernel(patch, memory):
    kernel = touched_adamw._kernel()

    def visit_rows(settings, previous, rows, count, out, bf16):
        if count:
            uses, blocks = _uses(settings, _integers(rows, count), out, bf16), list(memory.host_blocks())
            memory.use_bytes("visit_rows", None, [own for use in uses for own in _in_blocks(blocks, *use)])
        kernel.visit_rows(settings, previous, rows, count, out, bf16)

    patch.setattr(
        touched_adamw,
        "_kernel",
        lambda: types.SimpleNamespace(visit_rows=visit_rows, note_gradients=kernel.note_gradients),
    )


def _integers(address, count):
    return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(address))


def _uses(settings, rows, out, bf16):
    """Addresses, the number of bytes at each, and whether they are written."""
    tables, within = np.divmod(rows, settings.shard_rows)
    row_bytes, gradients = 4 * settings.width, _integers(settings.gradients, rows.max() + 1)[rows]
    yield gradients[gradients != 0], row_bytes, False
    for kind in KINDS:
        state = _integers(getattr(settings, kind), tables.max() + 1)[tables] + within * row_bytes
        yield state, row_bytes, False
        yield state[gradients != 0], row_bytes, True
    if out:
        yield np.array([out]), len(rows) * row_bytes // (2 if bf16 else 1), True


def _in_blocks(blocks, addresses, size, writes):
    addresses = np.sort(addresses)
    while len(addresses):
        block, span = next((own for own in blocks if int(addresses[0]) in own[1]), (None, None))
        assert block, "the kernel is given an address that no tensor on the host has"
        inside, addresses = np.split(addresses, [np.searchsorted(addresses, span.stop)])
        yield block, int(inside[0]) - span.start, int(inside[-1]) - span.start + size, writes
