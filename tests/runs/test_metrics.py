import json

import pytest

from pretrain.plan.flops import flops_per_token
from pretrain.runs import wandb_log
from tests.support.small import small_config
from tests.support.wandb_files import wandb_steps
from tests.support.wandb_server import wandb_server


def test_what_a_run_records(job):
    settings = ["train.steps=4", "wandb.mode=offline", "monitor.peak_tflops=0.001", "monitor.profile_steps=[2]"]
    job.run(*settings, "train.stop_at_step=2").ok()
    job.run(*settings, "checkpoint.every_minutes=1e-9", "checkpoint.keep=9").ok()
    assert list(job.checkpoints()) == [4, 3, 2]

    last = job.metrics()[-1]
    assert last["mfu"] == pytest.approx(last["tokens_per_second"] * flops_per_token(small_config()) / 1e9, abs=1e-3)
    assert last["seconds"].keys() == {"data", "rows", "backbone", "table_update", "saving", "other"}
    assert last["tokens_per_second"] == pytest.approx(7 * 16 / sum(last["seconds"].values()), rel=0.02)
    assert 0 < last["table_grad_norm"] < last["grad_norm"]
    assert (len(last["key_norm"]), len(last["memory_norm"]), last["seconds_left"]) == (2, 2, 0)
    trace = json.loads((job.path / "profiles" / "step-00000002.json").read_text())
    assert {"rows", "backbone"} <= {event.get("name") for event in trace["traceEvents"]}

    files = sorted(job.path.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{job.status()['id']}.wandb"] * 2
    logged = [row for file in files for row in wandb_steps(file)]
    assert [(row["_step"], row["loss"]) for row in logged] == [
        (record["step"], record["loss"]) for record in job.metrics()
    ]
    assert logged[-1]["key_norm/layer_01"] == last["key_norm"][1]


def test_a_log_that_is_still_uploading_does_not_end_the_next_one(tmp_path, monkeypatch):
    """As after a rewind, when W&B is slow."""
    config, log = small_config(f"run_dir={tmp_path}", "wandb.mode=offline"), None
    for run_id, patience in (("first", 0), ("second", 240)):
        monkeypatch.setattr(wandb_log, "FINISH_SECONDS", patience)
        log = wandb_log.WandbLog(config, run_id, [{"step": 1, "loss": 2.0}], after=log)
        log.log({"step": 2, "loss": 1.0})
        log.finish()
    logged = {
        file.stem: [row["loss"] for row in wandb_steps(file)] for file in tmp_path.glob("wandb/offline-*/*.wandb")
    }
    assert logged == {"run-first": [2, 1], "run-second": [2, 1]}


def test_a_wandb_failure_does_not_stop_training(job):
    outcome = job.run("train.steps=3", "wandb.mode=offline", "wandb.project=not/a#name").ok()
    assert "W&B failed" in outcome.err
    assert job.step() == 3


def test_a_killed_run_is_dead_and_wandb_gets_the_steps_that_it_lost(job, cli):
    settings = ["train.steps=9000", "wandb.mode=offline"]
    job.run(*settings, "train.stop_at_step=3").ok()
    with job.start_ranks(*settings, ranks=1) as running:
        running.until(lambda: job.step() > 12 and len(list(job.path.glob("wandb/offline-run-*"))) == 2)
        assert json.loads(cli("status", job.path, "--json").ok().out)[0]["state"] == "running"
    assert "dead" in cli("status", job.folder).ok().out
    job.run(*settings, f"train.stop_at_step={max(job.checkpoints()) + 2}").ok()
    logged = [row for file in sorted(job.path.glob("wandb/offline-run-*/*.wandb")) for row in wandb_steps(file)]
    assert [(row["_step"], row["loss"]) for row in logged] == [(line["step"], line["loss"]) for line in job.metrics()]


def test_an_online_run_that_resumes_logs_each_step_once(job):
    with wandb_server() as server:
        for stop in (3, 5):
            outcome = job.run("wandb.mode=online", f"train.stop_at_step={stop}", env=server.environment).ok()
            assert "W&B failed" not in outcome.err
            assert "less than the current step" not in outcome.err
    assert [json.loads(line)["_step"] for line in server.history] == [1, 2, 3, 4, 5]
