import itertools
from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pretrain.model.table_index import TokenIndex
from pretrain.train.tables.selection import select_rows

batches = arrays(np.int64, (6, 2, 3), elements=st.integers(0, 49))


@dataclass(frozen=True)
class Remainder:
    num_rows: int

    def row_ids(self, token_ids):
        return token_ids % self.num_rows


@given(batches)
def test_the_token_index_selects_each_token_once(token_ids):
    row_ids, inverse, waves = select_rows(TokenIndex(50), token_ids)
    assert np.array_equal(np.sort(row_ids), np.unique(token_ids))
    assert list(waves) == [0, 1, 2, 4]
    for start, stop in itertools.pairwise([*waves, len(token_ids)]):
        assert np.array_equal(row_ids[waves[start]], np.setdiff1d(token_ids[start:stop], token_ids[:start]))
    assert np.array_equal(row_ids[inverse], token_ids)


@given(batches)
def test_the_index_decides_the_rows(token_ids):
    row_ids, inverse, _ = select_rows(Remainder(7), token_ids)
    assert np.array_equal(np.sort(row_ids), np.unique(token_ids % 7))
    assert np.array_equal(row_ids[inverse], token_ids % 7)
