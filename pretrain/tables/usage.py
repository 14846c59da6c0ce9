"""How many of a table's rows a batch touches, and how often its n-grams collide."""

import numpy as np

from pretrain.model.spec.tables import TableSet
from pretrain.tables.selection import RowSelection

# Odd, so that the fingerprints of two n-grams differ unless by a chance of about 2⁻⁶⁴.
FINGERPRINT_BASE = np.uint64(0x9E3779B97F4A7C15)


def table_usage(tables: TableSet, recent: np.ndarray, selection: RowSelection) -> dict[str, float]:
    """The collision rate is the share of the distinct n-grams that found their row taken by another of the batch."""
    rows, orders = len(selection.row_ids), tables.index.read_orders
    if not tables.is_hashed:
        return {"rows_touched": rows, "collision_rate": 0.0}
    fingerprints, ngrams = np.zeros(recent.shape[:-1], np.uint64), 0
    for order in range(1, max(orders) + 1):
        fingerprints = fingerprints * FINGERPRINT_BASE + recent[..., order - 1].astype(np.uint64)
        if order in orders:
            ngrams += orders.count(order) * (1 + int(np.count_nonzero(np.diff(np.sort(fingerprints, axis=None)))))
    return {"rows_touched": rows, "collision_rate": round(1 - rows / ngrams, 6)}


def usage_name(tables: TableSet) -> str:
    """The tables of a set share their index, and so these figures."""
    return tables.module_names[0] if len(tables.module_names) == 1 else tables.kind
