"""Which rows a batch reads. It needs only the token IDs, so the data loader's thread works it out ahead of the step."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain.config.layout import WAVE_STARTS
from pretrain.data.batches import Batch
from pretrain.model.lookback import WithinBatch, document_depth, recent_tokens


class RowSelection(NamedTuple):
    # The distinct rows, wave after wave, and sorted within each.
    row_ids: np.ndarray
    # For each read, where its row is in `row_ids`. It has the shape of the reads.
    inverse: np.ndarray
    # By the micro-batch at which a wave begins, where its rows are in `row_ids`.
    waves: dict[int, slice]


def recent_tokens_of(batch: Batch, count: int) -> Tensor:
    """[micro-batches, sequences, tokens, count], as a `TableIndex` takes them."""
    token_ids = torch.from_numpy(batch.input_ids)
    lookback = WithinBatch(torch.arange(token_ids.shape[-1])[None])
    if batch.document_starts is not None and count > 1:
        lookback = WithinBatch(document_depth(torch.from_numpy(batch.document_starts).flatten(0, 1)))
    return recent_tokens(token_ids.flatten(0, 1), lookback, count).unflatten(0, token_ids.shape[:2])


def select_rows(reads: np.ndarray, num_rows: int) -> RowSelection:
    """`reads` has row IDs, and its first axis is the micro-batches. Its size bounds the cost, not the table's."""
    if num_rows > reads.size:
        distinct, places = np.unique(reads, return_inverse=True)
        among_distinct = select_rows(places.reshape(reads.shape), len(distinct))
        return among_distinct._replace(row_ids=distinct[among_distinct.row_ids])
    starts = [start for start in WAVE_STARTS if start < len(reads)]
    # Marking the rows takes one pass, where np.unique would sort. The earliest mark is written last.
    first_wave = np.full(num_rows, -1, np.int8)
    for wave, read in reversed(list(enumerate(np.split(reads, starts[1:])))):
        first_wave[read] = wave
    by_wave = [np.flatnonzero(first_wave == wave) for wave in range(len(starts))]
    row_ids, place = np.concatenate(by_wave), np.empty(num_rows, np.int64)
    place[row_ids] = np.arange(len(row_ids))
    spans = itertools.pairwise(itertools.accumulate(map(len, by_wave), initial=0))
    return RowSelection(row_ids, place[reads], {start: slice(*span) for start, span in zip(starts, spans, strict=True)})
