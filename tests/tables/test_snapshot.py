import threading

import numpy as np
import pytest
import torch

from pretrain.checkpoint import blocks
from pretrain.checkpoint.slices import TensorSlice
from pretrain.tables import snapshot
from pretrain.tables.snapshot import Snapshot

TABLES, ROWS = 2, 50


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 28)
    weights, last_update = torch.randn(TABLES, ROWS, 4), torch.zeros(TABLES, ROWS, dtype=torch.int32)

    def change(saving, rows, update):
        saving.before_changing(rows)
        weights.view(-1, 4)[rows] += 1
        last_update.view(-1)[rows] = update

    return weights, last_update, change


def test_blocks_are_as_they_were_however_steps_and_writes_interleave(tables):
    (weights, last_update, change), rng = tables, np.random.default_rng(0)
    saving = Snapshot(list(zip(weights, last_update, strict=True)), last_update, 0)
    # A shard begins somewhere in its table, and may end with padding that is not saved.
    parts = [
        TensorSlice("", (999, *own.shape[1:]), (100, 0)[: own.dim()], own[:47]) for own in (*weights, *last_update)
    ]
    wanted = [(block, block.values.clone()) for block in saving.blocks(parts)]
    # Twice, as after a full disk.
    for update, (block, values) in enumerate(wanted * 2, start=1):
        change(saving, rng.choice(TABLES * ROWS, 9, replace=False), update)
        assert torch.equal(block.read(), values)
    assert not any(torch.equal(block.values, values) for block, values in wanted)


def test_training_waits_once_the_old_rows_would_fill_their_room(tables, monkeypatch):
    weights, last_update, change = tables
    monkeypatch.setattr(snapshot, "snapshot_bytes", lambda _: 10 * (16 + 4 + 8))
    saving = Snapshot(list(zip(weights, last_update, strict=True)), last_update, 0)
    for update in (1, 2):
        change(saving, np.arange(10), update)
    (training := threading.Thread(target=change, args=(saving, np.arange(11), 3))).start()
    training.join(0.2)
    assert last_update.max() == 2
    saving.release()
    training.join()
    assert last_update.max() == 3
