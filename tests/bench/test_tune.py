"""Which layouts `tune` tries and writes. Nothing here depends on how long anything takes."""

import json
from contextlib import suppress

import psutil
import pytest

from pretrain.bench import tune
from pretrain.bench.worker_group import WorkerFailed
from pretrain.config.load import load_config
from tests.support.commands import PRETRAIN, Job, Running, run


@pytest.fixture
def made_up_times(monkeypatch):
    """Larger micro-batches are faster until they run out of memory at 4, and so are TP2 and sequence parallelism."""

    def time_steps(config, ranks, steps):
        size, parallel = config.train.micro_batch_size, config.parallel
        if size >= 4:
            raise WorkerFailed("ma", "torch.OutOfMemoryError: CUDA out of memory.", killed=False)
        seconds = 10 - size - parallel.tensor - parallel.sequence + bool(config.train.activation_checkpointing)
        return {"seconds": {"median": seconds - 0.001 * (not parallel.offload_tables)}}

    monkeypatch.setattr(tune, "time_steps", time_steps)


def test_the_fastest_layout_extends_the_config_and_keeps_its_run(cli, tmp_path, made_up_times):
    job, out = Job(tmp_path, "unused", "train.micro_batch_size=1"), tmp_path / "tuned" / "fast.json"
    table = cli("tune", *job.arguments("seed=9"), "--ranks", 2, "--out", out).ok().out
    assert "out of memory" in table
    assert json.loads(out.read_text())["extends"] == "../small.json"
    wanted = ["seed=9", "train.micro_batch_size=2", "parallel.tensor=2", "parallel.sequence=true"]
    assert load_config(out) == load_config(job.config, wanted)


def test_a_preset_is_extended_by_name(cli, tmp_path, made_up_times):
    cli("tune", "--config", "ma_tiny", "--ranks", 2, "--out", tmp_path / "fast.json").ok()
    assert load_config(tmp_path / "fast.json").run_dir == "runs/ma_tiny"


def test_what_cannot_work_is_refused_before_any_trial(cli, tmp_path):
    job = Job(tmp_path, "unused")
    cli("tune", *job.arguments(), "--out", job.config).refused("exists")
    huge = job.arguments("model.vocab_size=4e8", "model.num_layers=500")
    cli("tune", *huge, "--out", tmp_path / "out.json").refused("No layout")


def test_a_job_gets_a_whole_node(cli, tmp_path):
    script = cli("tune", "--config", "ma_2048_20B", "--out", tmp_path / "a b.json", "--submit", "--dry-run").ok().out
    assert {"#SBATCH --gpus-per-node=8", "#SBATCH --cpus-per-task=64", "#SBATCH --mem=0"} <= set(script.splitlines())
    assert f"'--out={tmp_path}/a b.json' --ranks=8" in script
    run(["bash", "-n"], input=script).ok()
    assert not any(tmp_path.iterdir())


@pytest.mark.thorough
def test_a_trial_that_the_kernel_kills_does_not_end_the_search(tmp_path, corpus):
    job, out = Job(tmp_path, corpus, "train.global_batch_size=1", "model.attention=standard"), tmp_path / "fast.json"
    with Running([([*PRETRAIN, "tune", *job.arguments(), "--out", out], {})], tmp_path / "log") as running:

        def trials():
            with suppress(psutil.Error):  # a library's short-lived child has ended
                children = psutil.Process(running.processes[0].pid).children()
                return [child for child in children if "pretrain.bench.worker" in child.cmdline()]

        running.until(trials)
        trials()[0].kill()
        assert "out of memory" in running.finish().ok().err
    assert load_config(out).train.activation_checkpointing
