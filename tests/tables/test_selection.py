import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pretrain.data.batches import Batch
from pretrain.model.spec.table_index import NgramIndex
from pretrain.model.spec.tables import NGRAMS, TableSet
from pretrain.tables.selection import recent_tokens_of, select_rows
from pretrain.tables.usage import table_usage

batches = arrays(np.int64, (6, 2, 3), elements=st.integers(0, 49))


@given(batches, st.sampled_from([1, 2**22]))
def test_each_row_is_selected_once_in_the_wave_that_first_reads_it(token_ids, spacing):
    reads = token_ids % 30 * spacing
    row_ids, inverse, waves = select_rows(reads, 30 * spacing)
    assert np.array_equal(np.sort(row_ids), np.unique(reads))
    assert list(waves) == [0, 1, 2, 4]
    for start, stop in itertools.pairwise([*waves, len(reads)]):
        assert np.array_equal(row_ids[waves[start]], np.setdiff1d(reads[start:stop], reads[:start]))
    assert np.array_equal(row_ids[inverse], reads)


def test_usage_counts_rows_and_ngrams_that_share_one():
    """The bigrams are (none, 5), (5, 6), (6, 5) and (6, 7), and one row takes them all."""
    batch = Batch(np.array([[[5, 6, 5, 6, 7]]]), None, None, 5)
    for rows, wanted in ((1, (1, 0.75)), (2**20, (4, 0))):
        tables, recent = TableSet(NGRAMS, NgramIndex((2,), rows), (0,), 1, 2), recent_tokens_of(batch, 2)
        usage = table_usage(tables, recent.numpy(), select_rows(tables.row_ids(recent).numpy(), rows))
        assert (usage["rows_touched"], usage["collision_rate"]) == wanted
