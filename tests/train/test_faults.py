"""The loop under kills, non-finite gradients and a full disk, in real processes."""

import os
import random
import time

import pytest
import torch

from pretrain.checkpoint import store
from tests.support.commands import FAULTY, LONG, Job, run


def kill_repeatedly(job, kills, stride):
    """Returns how many kills left a save unfinished."""
    rng, mid_save = random.Random(7), 0
    for number in range(kills):
        with job.start_ranks() as running:
            starts = job.path / "starts.jsonl"
            running.until(lambda: starts.exists() and starts.read_text().count("\n") > number)  # noqa: B023
            target = job.step() + rng.randint(1, stride)
            running.until(lambda: job.step() >= target)  # noqa: B023
            if number % 2:
                time.sleep(rng.uniform(0, 0.05))
            else:
                running.until(lambda: any((job.path / "checkpoints").glob(".*.partial")))
                time.sleep(rng.uniform(0, 0.01))
            for process in rng.sample(running.processes, rng.randint(1, 2)):
                process.kill()
            assert running.finish(60).code != 0
        mid_save += any((job.path / "checkpoints").glob(".*.partial"))
    return mid_save


@pytest.mark.slow
def test_kill_9_loses_nothing_but_steps(job, undisturbed):
    assert kill_repeatedly(job, 4, stride=8) > 0
    job.run(ranks=2).ok()
    job.assert_same_as(undisturbed)


@pytest.mark.skipif(not os.environ.get("PRETRAIN_KILLS"), reason="set PRETRAIN_KILLS=50 for the long soak")
def test_many_kills(tmp_path, corpus):
    kills = int(os.environ["PRETRAIN_KILLS"])
    calm, job = (Job(tmp_path / name, corpus, f"train.steps={14 * kills}", "checkpoint.every_steps=5") for name in "ab")
    calm.run(ranks=2).ok()
    print(f"{kill_repeatedly(job, kills, stride=8)} of {kills} kills fell inside a save")
    job.run(ranks=2).ok()
    job.assert_same_as(calm)


@pytest.mark.slow
@pytest.mark.parametrize("update", ["touched", "dense"])
def test_a_gradient_that_is_not_finite_skips_both_optimizers(job, corpus, update):
    settings = ["train.steps=5", "checkpoint.every_steps=1", "checkpoint.keep=9", f"parallel.table_update={update}"]
    with job.start_ranks(*settings, program=FAULTY, env={"FAULT": "nan and stop", "FAULT_STEPS": "[3]"}) as running:
        assert "Step 3 was skipped" in running.finish().ok().err
    torch.testing.assert_close(job.state(3), job.state(2), rtol=0, atol=0)
    job.run(*settings, ranks=2).ok()
    assert [record["skipped"] for record in job.metrics()] == [False, False, True, False, False]
    assert store.read_metadata(job.checkpoints()[5]).train_state.updates == 4

    unbroken = Job(job.folder / "unbroken", corpus, *LONG)
    with unbroken.start_ranks(*settings, program=FAULTY, env={"FAULT": "nan", "FAULT_STEPS": "[3]"}) as running:
        running.finish().ok()
    job.assert_same_as(unbroken)


@pytest.mark.slow
def test_many_skipped_steps_stop_the_run_without_saving(job):
    environment = {"FAULT": "nan", "FAULT_STEPS": str(list(range(7, 60)))}
    with job.start_ranks("checkpoint.keep=1", program=FAULTY, env=environment) as running:
        running.finish().refused("10 steps in a row")
    assert list(job.checkpoints()) == [5]


@pytest.mark.slow
def test_a_full_disk_leaves_earlier_checkpoints_whole(job, undisturbed, small_disk):
    job.path.symlink_to(small_disk)
    job.run("checkpoint.keep=9", ranks=2).refused("Could not write", "free some")
    assert job.checkpoints()
    assert [store.damage(folder) for folder in job.checkpoints().values()] == [None] * len(job.checkpoints())
    run(["mount", "-o", "remount,size=20m", small_disk]).ok()
    job.run(ranks=2).ok()
    job.assert_same_as(undisturbed)
