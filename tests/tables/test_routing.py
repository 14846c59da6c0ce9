"""Plays every rank's routes against each other, for more layouts than real ranks could try."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.layout import shard_shifts, table_groups
from pretrain.config.load import load_config
from pretrain.tables.routing import Requests, Router, own_shard
from pretrain.tables.selection import select_rows

SHARD_ROWS = 5


def asked_of(owner, requests, tensor):
    """What the all-to-all of every rank's requests leaves with one of them."""
    peers, own = requests[owner % tensor :: tensor], owner // tensor
    rows = [np.split(peer.rows, np.cumsum(peer.counts.sum((1, 2))))[own] for peer in peers]
    return Requests(np.stack([peer.counts[own] for peer in peers]), np.concatenate(rows))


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
    routers = [Router(rank, tensor, data, SHARD_ROWS, tables, slices, min(tables, 4)) for rank in ranks]
    requests = [routers[rank].requests(selections[rank // tensor]) for rank in ranks]
    plans = [routers[rank].plan(selections[rank // tensor], asked_of(rank, requests, tensor)) for rank in ranks]

    def sent_by(owner, route):
        """(table, row ID, slice) for each reader."""
        place, piece = np.divmod(route.delivery.served, slices)
        table, row = np.divmod(route.rows[place], SHARD_ROWS)
        shard = np.array([own_shard(owner, tensor, data, shift) for shift in shifts])[table]
        labels = np.stack([table, shard * SHARD_ROWS + row, piece], axis=1)
        return np.split(labels, np.cumsum(route.delivery.served_counts)[:-1])

    for number, transfers in enumerate(zip(*(plan.reads + plan.returns for plan in plans), strict=True)):
        sent = [sent_by(owner, transfer.route) for owner, transfer in enumerate(transfers)]
        for reader, (own_tables, rows, _, (served_rows, delivery)) in enumerate(transfers):
            assert np.all(np.diff(served_rows) > 0)
            assert [len(parts[reader]) for parts in sent] == delivery.owner_counts
            at_owners = np.concatenate([parts[reader] for parts in sent])
            row_ids, piece = selections[reader // tensor].row_ids[rows], reader % tensor * slices // tensor
            at_reader = np.array([[t, row, piece] for t in own_tables for row in row_ids], int).reshape(-1, 3)
            source, target = (at_owners, at_reader) if number < len(plans[0].reads) else (at_reader, at_owners)
            assert len(source) == len(target)
            assert np.array_equal(source[delivery.order], target)


def test_what_a_rank_sends_and_gets_follows_its_own_share_of_the_batch():
    rows, reads, rng = 2**22, 4096, np.random.default_rng(0)
    for data in (4, 32):
        selections = [select_rows(rng.integers(0, rows, (1, reads)), rows) for _ in range(data)]
        requests = [Router(rank, 1, data, rows // data, 1, 1, 1).requests(own) for rank, own in enumerate(selections)]
        assert len(requests[0].rows) == len(selections[0].row_ids)
        assert 0.9 * reads < len(asked_of(0, requests, 1).rows) < 1.1 * reads


def test_small_tables_travel_together():
    groups = [
        table_groups(load_config(name).model.architecture.table_sets[0]) for name in ("ma_tiny", "ma_1024_mqa_10B")
    ]
    assert groups == [1, 4]
