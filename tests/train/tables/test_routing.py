"""Plays every rank's routes against each other, for more layouts than real ranks could try."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.train.tables.routing import Router, own_shard, shard_shifts
from pretrain.train.tables.selection import select_rows

SHARD_ROWS = 5


@given(
    st.sampled_from([(1, 1), (2, 1), (2, 2), (4, 2), (4, 4)]),
    st.integers(2, 5),
    st.integers(1, 7),
    st.integers(1, 9),
    st.integers(0, 99),
)
def test_every_rank_gets_its_slice_of_the_rows_that_it_reads(tensor_and_slices, data, tables, micro_batches, seed):
    tensor, slices = tensor_and_slices
    shifts = shard_shifts(tables, tensor * data)
    ranks, vocabulary = range(tensor * data), SHARD_ROWS * tensor * data
    batches = np.random.default_rng(seed).integers(0, vocabulary, (data, micro_batches, 1, 3))
    selections = [select_rows(batch, vocabulary) for batch in batches]
    routers = [Router(rank, tensor, data, SHARD_ROWS, shifts, slices) for rank in ranks]
    requests = np.stack([routers[0].request(selection) for selection in selections])
    plans = [routers[rank].plan(selections[rank // tensor], requests) for rank in ranks]

    def sent_by(owner, route):
        """(table, row ID, slice) for each reader."""
        place, piece = np.divmod(route.delivery.served, slices)
        table, row = np.divmod(route.rows[place], SHARD_ROWS)
        shard = np.array([own_shard(owner, tensor, data, shift) for shift in shifts])[table]
        labels = np.stack([table, shard * SHARD_ROWS + row, piece], axis=1)
        return np.split(labels, np.cumsum(route.delivery.served_counts)[:-1])

    for transfers in zip(*(plan.reads + plan.returns for plan in plans), strict=True):
        sent = [sent_by(owner, transfer.route) for owner, transfer in enumerate(transfers)]
        for reader, (own_tables, rows, _, (_, delivery)) in enumerate(transfers):
            assert [len(parts[reader]) for parts in sent] == delivery.owner_counts
            arrived = np.concatenate([parts[reader] for parts in sent])
            row_ids, piece = selections[reader // tensor].row_ids[rows], reader % tensor * slices // tensor
            assert arrived[delivery.by_table].tolist() == [[t, row, piece] for t in own_tables for row in row_ids]
            assert np.array_equal(arrived[delivery.by_table][delivery.by_owner], arrived)
