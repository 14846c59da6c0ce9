"""A rise in the loss is named, and the last checkpoint before it outlives pruning."""

import json
from contextlib import nullcontext

import numpy as np
import pytest

from pretrain.checkpoint.store import CheckpointMetadata, TrainState
from pretrain.common.errors import UserError
from pretrain.runs.divergence import require_not_ruined
from pretrain.runs.records import write_records
from pretrain.runs.retention import guarded_spikes
from pretrain.runs.spikes import SpikeFinder
from tests.support.commands import Job
from tests.support.small import small_config


def healthy(steps, noise, seed=0):
    return 2.5 + 8 * np.arange(1, steps + 1) ** -0.4 + np.random.default_rng(seed).normal(0, noise, steps)


def found_in(losses, changes=()):
    return SpikeFinder(({"step": step, "loss": float(loss)} for step, loss in enumerate(losses, 1)), changes)


@pytest.mark.parametrize("noise", [0.0, 0.02, 0.15, 0.4])
def test_noise_is_no_spike(noise):
    assert found_in(healthy(20_000, noise)).spikes == []


def test_a_sudden_spike_is_dated_and_ends():
    losses = healthy(1000, 0.02)
    losses[499:520] += np.linspace(3, 0, 21)
    (spike,) = found_in(losses).spikes
    assert (spike.step, spike.last_sound_step, spike.peak) == (500, 498, losses[499])
    assert 520 <= spike.recovered_at < 530


def test_a_slow_rise_is_dated_from_before_it_was_certain():
    losses = healthy(3000, 0.02)
    losses[2000:] += np.arange(1000) * 0.002
    (spike,) = found_in(losses).spikes
    assert spike.recovered_at is None
    assert 2000 < spike.step < 2050, "the loss is then up by 0.1"


def test_other_data_has_another_scale():
    losses = healthy(1000, 0.02)
    losses[500:] += 1
    assert len(found_in(losses).spikes) == 1
    assert found_in(losses, ["after step 500, data: aaaa before, bbbb after"]).spikes == []


def test_many_spikes_guard_few_checkpoints():
    losses = healthy(3000, 0.02)
    losses[199::100] += 1
    losses[599] += 4
    spikes = found_in(losses).spikes
    assert (len(spikes), [spike.step for spike in guarded_spikes(spikes)]) == (29, [600, 2900, 3000])


def test_the_first_spike_since_the_lowest_loss_is_guarded():
    losses = np.full(1000, 3.0)
    for number, start in enumerate(range(200, 1000, 100)):
        losses[start] += 1 + number
    assert [spike.step for spike in guarded_spikes(found_in(losses).spikes)] == [201, 801, 901]


@pytest.mark.parametrize(("hard_batches", "is_ruined"), [(1, False), (5, True)])
def test_one_hard_batch_does_not_ruin_a_checkpoint(tmp_path, hard_batches, is_ruined):
    losses = healthy(60, 0.02)
    losses[30 : 30 + hard_batches] += 2
    write_records(tmp_path, [{"step": step, "tokens": step, "loss": loss} for step, loss in enumerate(losses, 1)])
    with pytest.raises(UserError, match="is ruined") if is_ruined else nullcontext():
        require_not_ruined(tmp_path, CheckpointMetadata(TrainState(30, 30), small_config(), {}), "")


@pytest.fixture
def bursting(tmp_path, corpus):
    """At the rate 0.01, but for what the test puts into the schedule."""

    def job(share, *settings):
        (plugin := tmp_path / "burst.py").write_text(
            f"def register(parts):\n    parts.schedule('burst', lambda step, warmup, total: {share})\n"
        )
        usual = ["optimizer.schedule=burst", "checkpoint.every_steps=10", "validation.every_steps=50"]
        return Job(tmp_path, corpus, f"plugins={plugin}", "train.global_batch_size=16", *usual, *settings)

    return job


@pytest.mark.parametrize("keep", [1, 2])
def test_a_spike_that_passes_is_shown_and_its_checkpoint_kept(bursting, cli, tmp_path, keep):
    job = bursting("100 if 40 <= step < 43 else 1", "train.steps=120", f"checkpoint.keep={keep}")
    job.run("train.stop_at_step=80").ok()
    assert "step-00000030, is kept" in job.run().ok().err
    assert list(job.checkpoints()) == [*[120, 110][:keep], 30]
    assert "has a spike at step 41" in cli("status", job.path).ok().out
    assert json.loads(cli("status", job.path, "--json").out)[0]["spikes"][0]["step"] == 41
    cli("report", job.path, "--out", tmp_path / "report").ok()
    assert "has a spike at step 41" in (tmp_path / "report" / "report.html").read_text()

    (job.path / "metrics.jsonl").unlink()
    job.run("train.steps=150").ok()
    assert 30 in job.checkpoints(), "status.json still knows of it"


def test_a_run_that_blows_up_keeps_a_way_back(bursting, cli, tmp_path):
    job = bursting("1 if step < 45 else 300", "train.steps=100")
    job.run("train.stop_at_step=70").ok()
    cli("export", job.path, "--out", tmp_path / "export").refused("is ruined", "step-00000040")
    job.run().refused("diverged at step 46", "--from-step 40")
    assert list(job.checkpoints()) == [100, 90, 40]
    branch = [f"run_dir={tmp_path / 'branch'}", "train.steps=110", "optimizer.schedule=cosine", "train.stop_at_step=42"]
    job.run(*branch, f"train.branch_from={job.path}").refused("is ruined", "step-00000040")
    job.run(*branch, f"train.branch_from={job.checkpoints()[40]}").ok()
