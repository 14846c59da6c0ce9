"""Which rows a batch reads. It needs only the token IDs, so the data loader's thread works it out ahead of the step."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain.config.layout import WAVE_STARTS
from pretrain.data.batches import Batch
from pretrain.model.lookback import WithinBatch, document_depth, recent_tokens
from pretrain.model.spec.tables import TableSet

# A hash makes dozens of passes. This many reads stay in the cache, and are too few for torch to start threads for.
HASHED_AT_ONCE = 2**15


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


def hashed_rows(tables: TableSet, recent: Tensor) -> np.ndarray:
    """[micro-batches, sequences, tokens, reads]"""
    reads = len(tables.index.read_orders)
    parts = recent.flatten(0, 2).split(max(HASHED_AT_ONCE // reads, 1))
    return np.concatenate([tables.row_ids(part).numpy() for part in parts]).reshape(*recent.shape[:3], reads)


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What `np.unique` gives with `return_inverse`, for a flat array of row numbers, which it overwrites."""
    in_order, positions, is_first = _sorted(values)
    return in_order[is_first], _unsorted(np.cumsum(is_first, dtype=np.int32) - 1, positions)


def select_rows(reads: np.ndarray, num_rows: int) -> RowSelection:
    """`reads` has row IDs, and its first axis is the micro-batches. Its size bounds the cost, not the table's."""
    starts = [start for start in WAVE_STARTS if start < len(reads)]
    select = _by_sorting if num_rows > reads.size else _by_marking
    by_wave, inverse = select(reads, starts, num_rows)
    spans = itertools.pairwise(itertools.accumulate(map(len, by_wave), initial=0))
    waves = {start: slice(*span) for start, span in zip(starts, spans, strict=True)}
    return RowSelection(np.concatenate(by_wave), inverse, waves)


def _by_marking(reads: np.ndarray, starts: list[int], num_rows: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Each wave's rows, and the inverse. The earliest wave's mark is written last."""
    first_wave = np.full(num_rows, -1, np.int8)
    for wave, read in reversed(list(enumerate(np.split(reads, starts[1:])))):
        first_wave[read] = wave
    by_wave = [np.flatnonzero(first_wave == wave) for wave in range(len(starts))]
    return by_wave, _places(by_wave, num_rows)[reads]


def _by_sorting(reads: np.ndarray, starts: list[int], _: int) -> tuple[list[np.ndarray], np.ndarray]:
    in_order, positions, is_first = _sorted(reads.astype(np.int64).ravel())
    firsts = np.flatnonzero(is_first)
    rows, first_micro_batch = in_order[firsts], positions[firsts].astype(np.int32) // reads[0].size
    spans = itertools.pairwise([*starts, len(reads)])
    by_wave = [np.flatnonzero((first_micro_batch >= start) & (first_micro_batch < stop)) for start, stop in spans]
    places = _places(by_wave, len(rows)).take(np.cumsum(is_first, dtype=np.int32) - 1)
    return [rows[wave] for wave in by_wave], _unsorted(places, positions).reshape(reads.shape)


def _places(by_wave: list[np.ndarray], size: int) -> np.ndarray:
    listed, places = np.concatenate(by_wave), np.empty(size, np.int32)
    places[listed] = np.arange(len(listed), dtype=np.int32)
    return places


def _sorted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sorts int64 `values` in place. Also gives where each was, and whether it is the earliest of its equals.

    A position rides in its value's low bits, since sorting values is several times as quick as argsort.
    """
    bits, positions = len(values).bit_length(), np.arange(len(values))
    values <<= bits
    values |= positions
    values.sort()
    np.bitwise_and(values, (1 << bits) - 1, out=positions)
    values >>= bits
    is_first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    return values, positions, is_first


def _unsorted(in_order: np.ndarray, positions: np.ndarray) -> np.ndarray:
    values = np.empty_like(in_order)
    values[positions] = in_order
    return values
