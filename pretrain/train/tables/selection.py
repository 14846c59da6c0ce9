"""Which rows a batch reads. It needs only the token IDs, so the data loader's thread works it out ahead of the step."""

from typing import NamedTuple

import numpy as np
import torch

from pretrain.model.table_index import TableIndex


class RowSelection(NamedTuple):
    # The distinct rows: those of the first micro-batch, sorted, and then the others, sorted.
    row_ids: np.ndarray
    # For each token, where its row is in `row_ids`. It has the batch's shape.
    inverse: np.ndarray
    # How many rows the first micro-batch reads.
    first_count: int


def select_rows(index: TableIndex, token_ids: np.ndarray) -> RowSelection:
    """`token_ids` is [micro-batches, sequences, tokens]."""
    rows = index.row_ids(torch.from_numpy(token_ids)).numpy()
    # Marking the rows takes one pass, where np.unique would sort.
    is_read = np.zeros((2, index.num_rows), bool)
    is_read[0, rows[0]] = is_read[1, rows[1:]] = True
    first, later = np.flatnonzero(is_read[0]), np.flatnonzero(is_read[1] & ~is_read[0])
    row_ids, place = np.concatenate([first, later]), np.empty(index.num_rows, np.int64)
    place[row_ids] = np.arange(len(row_ids))
    return RowSelection(row_ids, place[rows], len(first))
