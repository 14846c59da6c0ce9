"""Runs that are copied, damaged, taken back or blown up. Where an error gives advice, the test follows it."""

import json
import os
import re
import shutil
import signal

import pytest

from pretrain.checkpoint import store
from pretrain.compare.curves import read_curve
from tests.support.commands import PRETRAIN, Job, fingerprint_of, run_forked

SHORT = ["train.steps=9", "checkpoint.every_steps=3", "checkpoint.keep=9", "optimizer.eps=1e-15"]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory, corpus):
    job = Job(tmp_path_factory.mktemp("fresh"), corpus, *SHORT)
    job.run().ok()
    return job


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, corpus):
    job = Job(tmp_path_factory.mktemp("stopped"), corpus, *SHORT)
    job.run("train.stop_at_step=6").ok()
    return job


@pytest.fixture
def job(tmp_path, corpus):
    return Job(tmp_path, corpus, *SHORT)


def train_from_own_config(run, *words):
    return run_forked([*PRETRAIN, "train", "--config", run / "config.json", "--set", "train.stop_at_step=null", *words])


def advice_in(outcome):
    return re.search(r"--from-step \d+( --allow-changes)?", outcome.err)[0].replace("step ", "step=").split()


@pytest.mark.parametrize("copy", [shutil.copy2, os.link], ids=["cp -r", "cp -al"])
def test_a_copy_trains_and_its_original_is_left_alone(job, stopped, fresh, copy):
    before = fingerprint_of(stopped.path)
    shutil.copytree(stopped.path, job.path, copy_function=copy)
    train_from_own_config(job.path, "--set", "checkpoint.keep=1").ok()
    job.assert_same_as(fresh)
    assert fingerprint_of(stopped.path) == before
    assert job.status()["id"] != stopped.status()["id"], "they must not share a W&B run"


def test_a_copy_that_links_to_its_originals_checkpoints_is_refused(job, tmp_path):
    (tmp_path / "scratch").mkdir()
    job.path.mkdir()
    (job.path / "checkpoints").symlink_to(tmp_path / "scratch")
    job.run("train.stop_at_step=6").ok()
    train_from_own_config(shutil.copytree(job.path, tmp_path / "b", symlinks=True)).refused("cp -rL")
    train_from_own_config(shutil.copytree(job.path, tmp_path / "c")).ok()
    assert list(job.checkpoints()) == [6, 3]
    job.run("--from-step=3", "train.stop_at_step=4").ok()
    assert [list(store.checkpoints_in(run)) for run in job.path.glob("set-aside/*")] == [[6]]


def test_a_run_dir_that_was_edited_into_a_runs_config_is_obeyed(job, stopped, tmp_path):
    shutil.copytree(stopped.path, job.path)
    settings = json.loads((job.path / "config.json").read_text()) | {"run_dir": str(tmp_path / "new")}
    (job.path / "config.json").write_text(json.dumps(settings))
    train_from_own_config(job.path).ok()
    assert (list(job.checkpoints()), max(store.checkpoints_in(tmp_path / "new"))) == ([6, 3], 9)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


LOSSES = {
    "cut metrics": (lambda run: cut(run / "metrics.jsonl"), "lacks"),
    "cut status": (lambda run: cut(run / "status.json"), "status.json is missing or damaged"),
    "cut config": (lambda run: cut(run / "config.json"), "config.json is missing or cut off"),
    "empty lock": (lambda run: [(run / "lock" / name).touch() for name in ("1", "1.bak")], "lock"),
    "all but checkpoints": (
        lambda run: [shutil.rmtree(run / "lock"), *(path.unlink() for path in list(run.glob("*.json*")))],
        "lacks 6 of the 6 steps",
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_sound_checkpoints_are_enough(job, stopped, fresh, loss):
    shutil.copytree(stopped.path, job.path)
    lose, warning = LOSSES[loss]
    lose(job.path)
    assert re.search(f"Warning: .*{warning}", train_from_own_config(job.path).ok().err)
    assert [line["loss"] for line in job.metrics()[-3:]] == [line["loss"] for line in fresh.metrics()[-3:]]
    assert job.status()["state"] == "finished"


def test_a_finished_run_whose_metrics_are_cut_gets_its_final_loss_back(job, fresh, cli, tmp_path):
    shutil.copytree(fresh.path, job.path)
    (job.path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in fresh.metrics()[:7]))
    refusal = cli("efficiency", "--baseline", job.path, "--candidate", fresh.path, "--out", tmp_path / "out").refused()
    run_forked([*PRETRAIN, *refusal.err.split("run: pretrain ")[1].split()]).ok()
    assert read_curve(job.path, "validation").loss.tolist() == read_curve(fresh.path, "validation").loss.tolist()


def test_going_back_sets_the_later_steps_aside(job, fresh):
    shutil.copytree(fresh.path, job.path)
    job.run("--from-step=4").refused("one of these: 0, 3, 6, 9")
    job.run("--from-step=3", "optimizer.lr=0.02").refused("--allow-changes")
    assert not (job.path / "set-aside").exists()
    job.run("--from-step=3", "optimizer.lr=0.02", "--allow-changes").ok()
    (aside,) = (job.path / "set-aside").iterdir()
    assert {step: store.digest_of(path) for step, path in store.checkpoints_in(aside).items()} == {
        step: store.digest_of(fresh.checkpoints()[step]) for step in (9, 6)
    }
    assert (aside / "metrics.jsonl").read_bytes() == (fresh.path / "metrics.jsonl").read_bytes()
    assert job.status()["changes"] == ["after step 3, optimizer.lr: 0.01 before, 0.02 after"]

    job.run("--from-step=3").ok()
    job.assert_same_as(fresh)
    assert job.status()["changes"] == []


def test_a_requeued_job_goes_back_only_once(job, fresh):
    shutil.copytree(fresh.path, job.path)
    job.run("--from-step=3", "train.stop_at_step=5", env={"SLURM_JOB_ID": "8"}).ok()
    requeued = job.run("--from-step=3", env={"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"}).ok()
    assert "Resuming from step 5" in requeued.err


def test_settings_that_no_step_used_are_not_recorded(job, fresh):
    shutil.copytree(fresh.path, job.path)
    assert "have no effect" in job.run("optimizer.lr=0.5", "--allow-changes").ok().err
    assert json.loads((job.path / "config.json").read_text())["optimizer"]["lr"] == 0.01


def test_a_budget_cut_to_the_present_step_does_not_make_a_run_finished(job, stopped):
    shutil.copytree(stopped.path, job.path)
    job.run("train.steps=6").ok()
    assert job.status()["state"] == "stopped"


def test_other_validation_text_is_scored_and_never_joins_the_curve(job, stopped, corpus, tmp_path):
    other = Job(tmp_path / "other", corpus, *SHORT, "validation.tokens=64")
    other.run().ok()
    shutil.copytree(stopped.path, job.path)
    job.run("validation.tokens=64").ok()
    assert read_curve(job.path, "validation").loss.tolist() == read_curve(other.path, "validation").loss.tolist()[1:]


def test_a_changed_batch_stays_on_the_schedule_through_further_resumes(job):
    settings = ["train.tokens=2240", "optimizer.warmup_steps=8"]
    job.run(*settings, "train.stop_at_step=10").ok()
    job.run(*settings, "train.global_batch_size=14", "--allow-changes", "train.stop_at_step=11").ok()
    job.run(*settings, "train.global_batch_size=14").ok()
    # The cosine of 12, 14, 16, 18 and 20 steps of the first batch.
    assert [line["lr"] for line in job.metrics()[10:]] == pytest.approx(
        [7.75e-3, 5.5e-3, 3.25e-3, 1.603e-3, 1e-3], 1e-3
    )


def test_a_run_without_checkpoints_keeps_its_metrics(job):
    job.run("checkpoint.keep=0").ok()
    metrics = (job.path / "metrics.jsonl").read_bytes()
    refusal = job.run("checkpoint.keep=0", "model.hidden_size=16").refused("model.hidden_size: 32 before, 16 now")
    assert (job.path / "metrics.jsonl").read_bytes() == metrics
    job.run("checkpoint.keep=0", "model.hidden_size=16", *advice_in(refusal)).ok()
    assert [path.read_bytes() for path in job.path.glob("set-aside/*/metrics.jsonl")] == [metrics]


@pytest.mark.parametrize("steps", [6, 9], ids=["by the last step", "by skipping too many"])
def test_a_diverged_run_is_called_so_everywhere_and_its_advice_works(job, fresh, cli, tmp_path, steps):
    settings = [f"train.steps={steps}", "optimizer.lr=1e30", "checkpoint.every_steps=1", "train.max_skipped_steps=7"]
    refusal = job.run(*settings, ranks=2).refused("diverged at step 2")
    assert "Finished" not in refusal.err
    job.run(*settings).refused("diverged at step 2")
    assert "diverged at step 2" in cli("status", job.path).ok().out
    cli("export", job.path, "--out", tmp_path / "export").refused("diverged at step 2")
    cli("efficiency", "--baseline", job.path, "--candidate", fresh.path, "--out", tmp_path).refused(
        "diverged at step 2"
    )
    cli("report", job.path, "--out", tmp_path / "report").ok()
    assert "run diverged at step 2" in (tmp_path / "report" / "report.html").read_text()

    job.run(*advice_in(refusal)).ok()
    job.assert_same_as(fresh)


def test_a_late_divergence_goes_back_only_as_far_as_it_must(job, stopped, fresh):
    shutil.copytree(stopped.path, job.path)
    refusal = job.run("optimizer.lr=300", "--allow-changes", "checkpoint.every_steps=1").refused("diverged at step 8")
    assert advice_in(refusal)[0] == "--from-step=6"
    job.run(*advice_in(refusal)).ok()
    job.assert_same_as(fresh)


def test_a_stop_signal_saves_before_it_validates(job, corpus, tmp_path):
    settings = ["train.steps=40", "validation.every_steps=1"]
    with job.start(*settings, ranks=1) as running:
        running.until(job.step)
        running.processes[0].send_signal(signal.SIGTERM)
        running.finish().ok()
    assert ("val_loss" in job.metrics()[-1], max(job.checkpoints())) == (False, job.step())
    job.run(*settings).ok()
    calm = Job(tmp_path / "calm", corpus, *SHORT)
    calm.run(*settings).ok()
    job.assert_same_as(calm)
