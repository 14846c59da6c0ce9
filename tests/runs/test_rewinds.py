"""What `train.on_spike` and `optimizer.skip_spikes` do about junk in the data, and about a rate that is too high."""

import json
import shutil

import numpy as np
import pytest
import torch

from pretrain.checkpoint import store
from pretrain.config.load import read_config
from pretrain.runs.outliers import Outliers
from pretrain.runs.rewinds import Trouble, plan_rewind, steps_to_go_back_to, trouble_of
from pretrain.runs.spikes import SpikeFinder
from tests.support.commands import Job
from tests.support.small import small_config
from tests.support.spoilt import spoil, write_long_corpus
from tests.support.wandb_files import wandb_alerts

RECIPE = ["train.steps=70", "train.global_batch_size=16", "train.micro_batch_size=16", "optimizer.eps=1e-15"]
RECIPE += ["checkpoint.every_steps=10", "validation.every_steps=0", "train.spike_steps=5", "train.rewind_batches=8"]
REWIND = "train.on_spike=rewind"


def spoilt(folder, steps):
    corpus = write_long_corpus(folder / "corpus")
    spoil(read_config(Job(folder, corpus, *RECIPE).config), steps)
    return corpus


@pytest.fixture(scope="module")
def junk(tmp_path_factory):
    return spoilt(tmp_path_factory.mktemp("junk"), range(47, 54))


@pytest.fixture(scope="module")
def rewound(tmp_path_factory, junk):
    job = Job(tmp_path_factory.mktemp("rewound"), junk, *RECIPE, REWIND)
    job.log = job.run("wandb.mode=offline", ranks=2).ok().err
    return job


def test_a_rewind_gives_the_run_that_skips_the_same_batches(rewound, junk, tmp_path, cli):
    assert rewound.status()["rewinds"] == [
        {"spike_step": 47, "noticed_at": 51, "to_step": 40, "batches": [41, 55], "attempt": 1}
    ]
    assert (rewound.status()["state"], rewound.status()["spikes"], rewound.status()["changes"]) == ("finished", [], [])
    calm = Job(tmp_path, junk, *RECIPE)
    calm.config = rewound.path
    calm.run(f"run_dir={calm.path}", "wandb.mode=disabled", ranks=2).ok()
    rewound.assert_same_as(calm)
    assert [event["kind"] for event in calm.events()] == ["end"]

    assert "passes over batches 41 to 55" in cli("status", rewound.path).ok().out
    assert [alert.text for alert in wandb_alerts(rewound.path)] == [event["text"] for event in rewound.events()]
    assert [event["kind"] for event in rewound.events()] == ["spike", "rewind", "end"]
    (aside,) = rewound.path.glob("set-aside/*")
    bad, good = (json.loads(cli("batch", run, "--step", 47, "--json").ok().out) for run in (aside, rewound.path))
    assert (min(bad["sequences"][0]["ids"][1:-1]) >= 150, bad["batch"], good["batch"]) == (True, 47, 62)


@pytest.mark.parametrize("left", ["all", "checkpoints"])
def test_a_rewind_outlasts_a_resume_in_another_layout(rewound, junk, tmp_path, left):
    job = Job(tmp_path, junk, *RECIPE, REWIND)
    shutil.copytree(rewound.checkpoints()[60], store.step_folder(job.path, 60))
    if left == "all":
        shutil.copytree(rewound.path, job.path, ignore=shutil.ignore_patterns("step-*", "wandb"), dirs_exist_ok=True)
    job.run().ok()
    assert job.status()["rewinds"] == rewound.status()["rewinds"]
    assert [line["loss"] for line in job.metrics()[-10:]] == pytest.approx(
        [line["loss"] for line in rewound.metrics()[-10:]], rel=1e-4
    )


def test_a_kill_in_the_middle_of_a_rewind_does_not_lose_it(rewound, junk, tmp_path):
    job = Job(tmp_path, junk, *RECIPE, "train.on_spike=stop")
    job.run(ranks=2).refused("diverged at step 47", "still up at step 51", "--from-step 40")
    assert (list(job.checkpoints()), job.events()[-1]["kind"]) == ([50, 40], "end")
    as_killed = {"state": "running", "rewinds": rewound.status()["rewinds"], "is_rewinding": True}
    (job.path / "status.json").write_text(json.dumps(job.status() | as_killed))
    job.run(REWIND, ranks=2).ok()
    job.assert_same_as(rewound)


@pytest.mark.parametrize("update", ["touched", "dense"])
def test_without_a_checkpoint_it_goes_back_to_the_start(junk, tmp_path, update):
    settings = [
        *RECIPE,
        "checkpoint.every_steps=0",
        "train.steps=52",
        "optimizer.name=muon",
        f"parallel.table_update={update}",
    ]
    job, calm = (Job(tmp_path / name, junk, *settings) for name in "ab")
    job.run(REWIND).ok()
    (rewind,) = job.status()["rewinds"]
    calm.run(f"data.skip_batches={[rewind['batches']]}").ok()
    assert rewind["to_step"] == 0
    job.assert_same_as(calm)


def test_a_branch_goes_back_to_where_it_began_though_its_parent_has_gone_on(junk, tmp_path):
    parent = Job(tmp_path / "parent", junk, *RECIPE, "train.stop_at_step=30")
    parent.run().ok()
    settings = [*RECIPE, "checkpoint.every_steps=0", f"train.branch_from={parent.path}"]
    job, calm = (Job(tmp_path / name, junk, *settings) for name in "ab")
    job.run("train.on_spike=stop").refused("diverged at step 47")
    calm.run("data.skip_batches=[[39,55]]").ok()
    parent.run("train.stop_at_step=35").ok()
    rewind = {"spike_step": 47, "noticed_at": 51, "to_step": 30, "batches": [39, 55], "attempt": 1}
    as_killed = {"state": "running", "rewinds": [rewind], "is_rewinding": True}
    (job.path / "status.json").write_text(json.dumps(job.status() | as_killed))
    job.run(REWIND).ok()
    assert job.status()["branch"]["step"] == 30
    job.assert_same_as(calm)


def test_a_spike_that_comes_back_stops_the_run(corpus, tmp_path):
    (plugin := tmp_path / "burst.py").write_text(
        "def register(parts):\n    parts.schedule('burst', lambda step, warmup, total: 1 if step < 25 else 300)\n"
    )
    job = Job(tmp_path, corpus, *RECIPE, REWIND, f"plugins={plugin}", "optimizer.schedule=burst", "train.max_rewinds=2")
    job.run().refused("gone back 2 times in this place", "lower optimizer.lr", "--from-step 20")
    assert [(own["to_step"], own["batches"]) for own in job.status()["rewinds"]] == [(20, [21, 34]), (10, [11, 56])]
    assert job.status()["state"] == "diverged"


def troubles(losses, finder, config):
    for step, loss in enumerate(losses.tolist(), 1):
        finder.add({"step": step, "loss": loss})
        state = store.TrainState(step, step, skipped_in_a_row=int(np.isnan(losses[max(step - 10, 0) : step]).sum()))
        if trouble := trouble_of(config, finder, state, step, is_last=False):
            yield trouble


@pytest.mark.parametrize("spike", [1, np.nan])
def test_a_slightly_raised_loss_long_before_a_spike_is_not_thrown_away(spike):
    losses, config = np.random.default_rng(0).normal(2.3, 0.005, 4100), read_config("ma_8B")
    losses[1000:] += 0.07
    losses[3999:] += spike
    trouble = next(troubles(losses, SpikeFinder(), config))
    assert steps_to_go_back_to(trouble, [4000, 3800, 1000], 1, config) == [3800, 1000]
    assert plan_rewind(trouble, 3800, 1, config).batches == [3900, 4100]


@pytest.mark.parametrize(
    ("saved", "attempt", "chosen"),
    [([1990, 1800], 1, 1990), ([1990, 1800], 2, 1800), ([1850, 1700], 2, 1850), ([1990, 5], 2, 1990)],
)
def test_a_further_try_passes_a_checkpoint_just_before_the_spike(saved, attempt, chosen):
    assert steps_to_go_back_to(Trouble(2000, 1998, 2010, 2010, ""), saved, attempt, small_config())[0] == chosen


def test_a_trained_models_warm_up_is_no_spike():
    losses, config = np.random.default_rng(0).normal(2.2, 0.005, 5000), read_config("ma_8B")
    losses += np.minimum(np.arange(5000) / 2000, 1) * 0.15
    assert [any(troubles(losses, SpikeFinder(rewarm_steps=steps), config)) for steps in (0, 2000)] == [True, False]


def test_an_outlier_moves_nothing_and_the_window_outlasts_a_resume(tmp_path):
    settings = [*RECIPE, REWIND, "optimizer.skip_spikes=true", "train.steps=175", "checkpoint.milestones=[169]"]
    job = Job(tmp_path, spoilt(tmp_path, [170]), *settings)
    job.run("train.stop_at_step=168").ok()
    assert "Step 170 was skipped as an outlier" in job.run("parallel.tensor=2", ranks=2).ok().err
    assert [line["step"] for line in job.metrics() if line["skipped"] or "outlier" in line] == [170]
    torch.testing.assert_close(job.state(170), job.state(169), rtol=0, atol=0)
    assert (job.status()["state"], job.status()["rewinds"]) == ("finished", [])
    assert [event["kind"] for event in job.events()] == ["end", "end"], "one hard batch alerts no one"


def test_what_counts_as_an_outlier():
    rng, outliers = np.random.default_rng(0), Outliers()
    for loss, norm in zip(rng.normal(3, 0.01, 2000), rng.lognormal(0, 0.5, 2000), strict=True):
        assert not outliers.is_outlier(loss, norm)
        outliers.add(loss, norm)
    assert [outliers.is_outlier(*step) for step in ((3.5, 1), (3, 100), (3.2, 20))] == [True, True, False]
    skipped = []
    for _ in range(10):
        skipped.append(outliers.is_outlier(4, 1))
        outliers.add(4, 1)
    assert skipped == [True] * 4 + [False] * 6, "a lasting rise is trained on"


def test_neither_a_phase_nor_a_new_warm_up_is_a_spike():
    losses = 3 + np.random.default_rng(0).normal(0, 0.01, 600)
    losses[299:] += 1
    records = [{"step": n, "loss": loss, "phase": 1 + (n > 300)} for n, loss in enumerate(losses.tolist(), 1)]
    assert [spike.recovered_at for spike in SpikeFinder(records).spikes] == [301], "the hard batch before it"

    losses[299:] += np.minimum(np.arange(301) * 0.005, 0.5) - 1
    records = [{"step": n, "loss": loss} for n, loss in enumerate(losses.tolist(), 1)]
    assert len(SpikeFinder(records).spikes) == 1
    assert SpikeFinder(records, ["after step 299, optimizer.rewarm_steps: 0 before, 100 after"]).spikes == []
