"""Which rows a batch reads. It needs only the token IDs, so the data loader's thread works it out ahead of the step."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from pretrain.config.layout import WAVE_STARTS
from pretrain.model.table_index import TableIndex


class RowSelection(NamedTuple):
    # The distinct rows, wave after wave, and sorted within each.
    row_ids: np.ndarray
    # For each token, where its row is in `row_ids`. It has the batch's shape.
    inverse: np.ndarray
    # By the micro-batch at which a wave begins, where its rows are in `row_ids`.
    waves: dict[int, slice]


def select_rows(index: TableIndex, token_ids: np.ndarray) -> RowSelection:
    """`token_ids` is [micro-batches, sequences, tokens]."""
    rows = index.row_ids(torch.from_numpy(token_ids)).numpy()
    starts = [start for start in WAVE_STARTS if start < len(rows)]
    # Marking the rows takes one pass, where np.unique would sort. The earliest mark is written last.
    first_wave = np.full(index.num_rows, -1, np.int8)
    for wave, read in reversed(list(enumerate(np.split(rows, starts[1:])))):
        first_wave[read] = wave
    by_wave = [np.flatnonzero(first_wave == wave) for wave in range(len(starts))]
    row_ids, place = np.concatenate(by_wave), np.empty(index.num_rows, np.int64)
    place[row_ids] = np.arange(len(row_ids))
    spans = itertools.pairwise(itertools.accumulate(map(len, by_wave), initial=0))
    return RowSelection(row_ids, place[rows], {start: slice(*span) for start, span in zip(starts, spans, strict=True)})
