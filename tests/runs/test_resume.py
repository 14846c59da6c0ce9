import json
import shutil

import pytest

from pretrain.checkpoint import store
from pretrain.checkpoint.store import CheckpointMetadata, TrainState
from pretrain.common.errors import UserError
from pretrain.config.schema import CheckpointConfig
from pretrain.runs.resume import check_continuation
from pretrain.runs.retention import prune
from tests.support.commands import LONG, Job, fingerprint_of
from tests.support.small import small_config


def copy_of(undisturbed, job):
    shutil.copytree(undisturbed.path, job.path)
    return job.checkpoints()


def test_three_resumes_end_as_a_run_that_never_stopped(job, undisturbed):
    for step in (5, 10, 23):
        job.run(f"train.stop_at_step={step}", ranks=2).ok()
        assert (job.step(), job.status()["state"]) == (step, "stopped")
    assert "touched table update" in job.run(ranks=2).ok().err
    job.assert_same_as(undisturbed)

    assert [json.loads(line)["step"] for line in (job.path / "starts.jsonl").read_text().splitlines()] == [0, 5, 10, 23]
    assert "nothing to do" in job.run().ok().err


def test_a_run_that_was_set_to_the_dense_update_keeps_it_and_resumes_bit_for_bit(job, corpus):
    calm = Job(job.folder / "calm", corpus, *LONG)
    calm.run("train.steps=25", "parallel.table_update=dense").ok()
    # CPUAdam, left alone, would round differently after a restart at these steps.
    job.run("train.steps=25", "train.stop_at_step=5", "parallel.table_update=dense").ok()
    for step in (10, 25):
        assert "dense table update" in job.run("train.steps=25", f"train.stop_at_step={step}").ok().err
    job.assert_same_as(calm)


def test_pruning_keeps_the_newest_and_the_milestones(undisturbed):
    assert list(undisturbed.checkpoints()) == [60, 55, 50, 25]


def test_a_milestone_outlasts_its_setting(job, undisturbed):
    copy_of(undisturbed, job)
    prune(job.path, CheckpointConfig(keep=1), [], last_sound_step=60)
    assert list(job.checkpoints()) == [60, 50, 25]


def test_a_run_from_a_copied_checkpoint_logs_each_step_once(job, undisturbed):
    shutil.copytree(undisturbed.checkpoints()[55], store.step_folder(job.path, 55))
    lines = (undisturbed.path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (job.path / "metrics.jsonl").write_text("".join(lines[50:58]) + lines[58][:20])
    assert "Steps 56 to 58 were not saved" in job.run().ok().err
    assert [record["step"] for record in job.metrics()] == list(range(51, 61))


def test_damaged_checkpoints_are_passed_over(job, undisturbed):
    checkpoints = copy_of(undisturbed, job)
    flipped = bytearray((checkpoints[60] / "__1_0.distcp").read_bytes())
    flipped[len(flipped) // 2] ^= 1
    (checkpoints[60] / "__1_0.distcp").write_bytes(flipped)
    with (checkpoints[55] / "__0_0.distcp").open("r+b") as file:
        file.truncate(1000)
    messages = job.run(ranks=2).ok().err
    assert f"{checkpoints[60]} is damaged" in messages
    assert f"{checkpoints[55]} is damaged" in messages
    assert "Resuming from step 50" in messages
    job.assert_same_as(undisturbed)


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda folder: (folder / ".metadata").unlink()])
def test_a_run_without_a_usable_checkpoint_never_starts_afresh(job, undisturbed, lose):
    for folder in copy_of(undisturbed, job).values():
        lose(folder)
    before = fingerprint_of(job.path)
    job.run().refused("no usable checkpoint")
    assert fingerprint_of(job.path) == before


def test_a_changed_run_is_refused_once_and_left_alone(job, undisturbed):
    copy_of(undisturbed, job)
    before = fingerprint_of(job.path)
    job.run("optimizer.lr=0.5", "train.steps=70", ranks=2).refused(
        "optimizer.lr: 0.01 in the checkpoint, 0.5 now", "--allow-changes"
    )
    assert fingerprint_of(job.path) == before
    messages = job.run("train.global_batch_size=3", "train.steps=62", "--allow-changes").ok().err
    assert "ends at step 62, not 60" in messages
    assert job.metrics()[-1]["tokens"] == (60 * 7 + 2 * 3) * 16


@pytest.mark.parametrize(
    ("overrides", "fingerprint", "message"),
    [
        (["model.hidden_size=64"], "a", "model.hidden_size: 32 in the checkpoint, 64 now"),
        (["model.memory_target=key"], "a", "model.memory_target"),
        (["seed=4"], "a", "seed: 3 in the checkpoint, 4 now"),
        ([], "b", "data fingerprint"),
        (["train.steps=2"], "a", "this config ends at step 2"),
    ],
)
def test_what_no_flag_allows(overrides, fingerprint, message):
    with pytest.raises(UserError, match=message):
        check_continuation(
            CheckpointMetadata(TrainState(3, 336), small_config(), {"data fingerprint": "a"}),
            small_config(*overrides),
            {"data fingerprint": fingerprint},
            True,
        )


@pytest.mark.parametrize("override", ["optimizer.eps=1", "train.global_batch_size=8", "data.seq_len=8"])
def test_what_needs_the_flag(override):
    saved = CheckpointMetadata(TrainState(3, 336), small_config(), {"data fingerprint": "a"})
    check_continuation(saved, small_config(override), {}, True)
    with pytest.raises(UserError, match="--allow-changes"):
        check_continuation(saved, small_config(override), {}, False)
