"""Ladders that branch from their longest run, and scores along a run."""

import csv
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from pretrain.study.annealing import awaited_run
from pretrain.study.rungs import rungs_of
from pretrain.study.spec import Spec
from pretrain.study.stages import EvaluationFiles
from pretrain.study.sweep import Sweep
from tests.support.commands import Job
from tests.support.sweeps import STEP, WSD, write_sweep
from tests.support.tasks import write_tasks


def test_each_budget_waits_for_the_last_step_before_its_decay(tmp_path, prepared):
    ladder = [{"name": "s", "tokens": [10 * STEP, 40 * STEP, STEP, 21 * STEP]}]
    spec = Spec(**json.loads(write_sweep(tmp_path, prepared, anneal=True, ladder=ladder).read_text()))
    short, trunk, shortest, long = Sweep(spec, rungs_of(spec, tmp_path, tmp_path), tmp_path, EvaluationFiles()).runs()
    assert trunk.checkpoint.milestones == [7, 14]
    assert [run.train.branch_from[-2:] for run in (short, long)] == ["07", "14"]
    assert [awaited_run(run) for run in (short, trunk, shortest)] == [trunk.run_path, None, None]


def test_a_trunk_that_was_made_with_other_settings_is_not_branched_from(tmp_path, prepared):
    spec = Spec(**json.loads(write_sweep(tmp_path, prepared, anneal=True).read_text()))

    def runs(*overrides):
        return Sweep(spec, rungs_of(spec, tmp_path, tmp_path, overrides), tmp_path, EvaluationFiles()).runs()

    trunk = runs()[1]
    Job(tmp_path, prepared, *WSD).run(f"run_dir={trunk.run_dir}", "train.steps=12", "train.stop_at_step=3").ok()
    assert runs()[0].train.branch_from and not awaited_run(runs()[0])
    assert runs("optimizer.lr=0.001")[0].train.branch_from is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"set": {"optimizer.schedule": "cosine"}}, "needs optimizer.schedule wsd"), ({"ladder": None}, "needs a ladder")],
)
def test_a_sweep_that_cannot_anneal(cli, tmp_path, prepared, keys, message):
    cli("sweep", write_sweep(tmp_path, prepared, anneal=True, **keys), "--out", tmp_path / "out").refused(message)


@pytest.mark.thorough
def test_an_annealed_ladder_has_the_weights_of_a_plain_one_and_scores_along_the_way(cli, tmp_path, prepared):
    sweep = write_sweep(tmp_path, prepared, anneal=True, eval={"tasks": ["wikitext"], "steps": [2, 99]})
    command = ["sweep", sweep, "--out", tmp_path / "out", "--data", write_tasks(tmp_path / "tasks")]
    cli(*command).ok()
    assert cli(*command, "--dry-run").ok().out.count(": done") == 2
    short = tmp_path / "out" / f"a-s-{5 * STEP}tokens-seed3"
    assert json.loads((short / "starts.jsonl").read_text())["step"] == 3

    fresh = Job(tmp_path / "fresh", prepared, *WSD, "train.steps=5")
    fresh.run().ok()
    cli("export", fresh.path, "--out", fresh.path / "export").ok()
    ours, theirs = (load_file(run / "export" / "model.safetensors") for run in (short, fresh.path))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    (scored,) = tmp_path.glob("out/*/checkpoints/step-00000002")
    shutil.rmtree(scored)
    cli("report", tmp_path / "out", "--out", tmp_path / "report").ok()
    with (tmp_path / "report" / "figures" / "scores-wikitext_word_perplexity.csv").open() as file:
        points = list(csv.DictReader(file))
    assert [int(point["tokens"]) for point in points] == [2 * STEP, 12 * STEP]
    assert float(points[0]["score"]) > float(points[1]["score"])
