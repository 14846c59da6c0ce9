"""`pretrain stop` and `pretrain status` without Slurm."""

import json


def listed(cli, folder):
    (run,) = json.loads(cli("status", folder, "--json").ok().out)
    return run


def test_a_stopped_run_saves_and_can_go_on(cli, job):
    endless = ["train.steps=100000", "optimizer.warmup_steps=1", "checkpoint.every_steps=0"]
    with job.start(*endless) as running:
        running.until(lambda: job.step() > 3)
        live = listed(cli, job.folder)
        assert (live["state"], live["last_step"]) == ("running", 100_000)
        assert live["seconds_left"] > 0 and live["tokens_per_second"] > 0
        said = cli("stop", job.path).ok().out
        assert f"was stopped. Its last checkpoint is at step {job.step()}." in said
        assert "on `pretrain stop`" in running.finish().ok().err
    step, ended = job.step(), listed(cli, job.folder)
    assert (ended["state"], ended["step"], ended["seconds_left"], list(job.checkpoints())) == (
        "stopped",
        step,
        None,
        [step],
    )
    assert "was not training" in cli("stop", job.path).ok().out
    job.run(*endless, f"train.stop_at_step={step + 150}", ranks=2).ok()
    assert job.step() == step + 150, "the request was for the earlier launch alone"


def test_only_a_run_can_be_stopped(cli, tmp_path):
    cli("stop", tmp_path).refused("not a run directory")
    assert not list(tmp_path.iterdir())


def test_a_job_that_left_the_queue_without_starting(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (job := tmp_path / "run" / "slurm" / "20260101-000000-train-abcd").mkdir(parents=True)
    (job / "job-id").write_text("7")
    assert "dead before it started" in cli("status", tmp_path).ok().out


def test_a_launch_that_has_not_reached_the_lock_is_stopped_too(cli, job):
    job.run("train.stop_at_step=2").ok()
    with job.start_ranks("train.steps=100000", ranks=1, program=("-m", "tests.support.late_rank")) as running:
        cli("stop", job.path).ok()
        (job.folder / "go-on").touch()
        assert "on `pretrain stop`" in running.finish(60).ok().err
    assert (job.status()["state"], job.step()) == ("stopped", 3)
