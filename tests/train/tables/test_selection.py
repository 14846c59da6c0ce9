from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pretrain.model.table_index import TokenIndex
from pretrain.train.tables.selection import select_rows

batches = arrays(np.int64, (2, 3, 5), elements=st.integers(0, 49))


@dataclass(frozen=True)
class Remainder:
    num_rows: int

    def row_ids(self, token_ids):
        return token_ids % self.num_rows


@given(batches)
def test_the_token_index_selects_each_token_once(token_ids):
    row_ids, inverse, first_count = select_rows(TokenIndex(50), token_ids)
    assert np.array_equal(row_ids[:first_count], np.unique(token_ids[0]))
    assert np.array_equal(row_ids[first_count:], np.setdiff1d(token_ids[1], token_ids[0]))
    assert np.array_equal(row_ids[inverse], token_ids)


@given(batches)
def test_the_index_decides_the_rows(token_ids):
    row_ids, inverse, _ = select_rows(Remainder(7), token_ids)
    assert np.array_equal(np.sort(row_ids), np.unique(token_ids % 7))
    assert np.array_equal(row_ids[inverse], token_ids % 7)
