"""Which rows a batch reads. It needs only the token IDs, so the data loader's thread works it out ahead of the step."""

from typing import NamedTuple

import numpy as np
import torch

from pretrain.model.table_index import TableIndex


class RowSelection(NamedTuple):
    # The distinct rows, sorted.
    row_ids: np.ndarray
    # For each token, where its row is in `row_ids`. It has the batch's shape.
    inverse: np.ndarray


def select_rows(index: TableIndex, token_ids: np.ndarray) -> RowSelection:
    rows = index.row_ids(torch.from_numpy(token_ids)).numpy()
    # Marking the rows takes one pass, where np.unique would sort.
    is_read = np.zeros(index.num_rows, bool)
    is_read[rows] = True
    return RowSelection(np.flatnonzero(is_read), (np.cumsum(is_read) - 1)[rows])
