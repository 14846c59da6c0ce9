import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import UserError
from pretrain.config.layout import Layout, layout_for
from pretrain.data.order import Order, shuffled
from pretrain.data.prefetch import prefetch
from pretrain.data.run_data import RunData
from tests.support.small import small_config, write_megatron


def sequences(run_data, config, step, ranks=1):
    layout, size = layout_for(config, ranks), config.train.global_batch_size
    batches = [run_data.train.batch(step * size, size, layout, rank) for rank in range(layout.data)]
    return np.concatenate([b.input_ids[b.targets[..., 0] >= 0] for b in batches])


@given(size=st.integers(1, 3000), key=st.text(max_size=3))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(np.arange(size), size, key)) == list(range(size))


def test_the_order_is_the_same_in_every_release():
    assert Order([10**7], [1], 42).at(np.arange(3))[1].tolist() == [8650820, 9600571, 2405201]


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_a_steps_batch_is_the_same_in_every_layout(corpus, ranks):
    config = small_config(f"data.path={corpus}", "train.global_batch_size=256")
    assert np.array_equal(sequences(RunData(config), config, 5, ranks), sequences(RunData(config), config, 5))


def test_each_pass_has_every_token_once_as_a_target_in_a_new_order(tmp_path):
    for shard, ids in enumerate(np.split(np.arange(1601), [700, 705])):
        write_megatron(tmp_path / "train" / str(shard), [ids])
    run_data = RunData(
        small_config(f"data.path={tmp_path}", "model.vocab_size=1601", "validation.every_steps=0", "train.steps=30")
    )
    passes = [run_data.train.batch(start, 100, Layout(1, 1, 100, 1), 0) for start in (0, 100)]
    for batch in passes:
        assert sorted(batch.targets.flatten()) == list(range(1, 1601))
        assert np.array_equal(batch.input_ids + 1, batch.targets)
        assert abs(np.corrcoef(batch.targets[0, :, 0], np.arange(100))[0, 1]) < 0.3
    assert not np.array_equal(passes[0].targets, passes[1].targets)
    assert run_data.train.order.passes(30 * 7) == [2.1]


def test_a_blend_follows_its_weights(tmp_path):
    for value in (1, 2):
        write_megatron(tmp_path / str(value) / "a", [np.full(50, value)] * 100)
    blend = f'data.blend=[{{"path": "{tmp_path}/1", "weight": 3}}, {{"path": "{tmp_path}/2", "weight": 1}}]'
    config = small_config(blend, "train.global_batch_size=40")
    assert (sequences(RunData(config), config, 9)[:, 0] == 1).sum() == 30


def test_document_starts_are_where_bos_is(prepared):
    run_data = RunData(
        small_config(f"data.path={prepared}", "model.vocab_size=400", "data.mask_documents=true", "data.seq_len=512")
    )
    batch = run_data.train.batch(0, 7, Layout(1, 1, 7, 1), 0)
    assert np.array_equal(batch.document_starts[..., 1:], batch.input_ids[..., 1:] == 1)
    assert batch.document_starts[..., 1:].any()


def test_files_from_megatrons_own_builder_train_as_they_are(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "web_text.bin"), dtype=np.int32)
    for _ in range(300):
        builder.add_document(torch.arange(30), [10, 20])
    builder.finalize(str(tmp_path / "web_text.idx"))
    run_data = RunData(small_config(f"data.path={tmp_path / 'web_text'}", "data.mask_documents=true"))
    batch = run_data.train.batch(0, 7, Layout(1, 1, 7, 1), 0)
    assert np.array_equal((batch.input_ids + 1) % 30, batch.targets)
    assert np.array_equal(batch.document_starts[..., 1:], batch.targets[..., :-1] == 0)
    assert len(run_data.corpora[0].validation) == 90


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.vocab_size=399", "vocabulary of 400, but model.vocab_size is 399"),
        ("train.global_batch_size=1e6", "too few for one batch"),
        ("data.seq_len=40000", "too few for one sequence"),
    ],
)
def test_data_that_cannot_serve_the_run(prepared, override, message):
    with pytest.raises(UserError, match=message):
        RunData(small_config(f"data.path={prepared}", "model.vocab_size=400", "train.global_batch_size=1", override))


@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_a_truncated_shard(prepared, tmp_path, suffix):
    (shard,) = shutil.copytree(prepared, tmp_path / "data").glob(f"train/*.{suffix}")
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(UserError, match=shard.name):
        RunData(small_config(f"data.path={tmp_path / 'data'}", "model.vocab_size=400"))


def test_work_ahead_keeps_its_order_and_raises_in_turn():
    results = prefetch(lambda n: 12 // n, [3, 2, 1, 0, 4], workers=3, depth=4)
    assert [next(results) for _ in range(3)] == [4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(results)
