"""Grids and ladders. Most tests here write each run's result from a known law instead of training it."""

import csv
import json
import math

import pytest

from pretrain.study.rungs import rungs_of, trials_of
from pretrain.study.spec import Spec, load_spec
from pretrain.study.stages import EvaluationFiles
from pretrain.study.sweep import Sweep
from tests.support.commands import PRETRAIN, Job, Running, fingerprint_of
from tests.support.runs import law

RATES = {"optimizer.lr": [0.001, 0.003, 0.009]}
PAIR = [{"name": "standard", "config": "std_tiny"}, {"name": "ma", "config": "ma_tiny"}]


def sweep_of(folder, **keys):
    spec = Spec.model_validate({"variants": PAIR, "baseline": "standard"} | keys)
    return Sweep(spec, rungs_of(spec, folder, folder), folder, EvaluationFiles())


def finish(config, best_rate=0.003):
    """MA is 1.25 times as fast. The test loss prefers the highest rate, and a rate of 1 diverges."""
    run, rate, tokens = config.run_path, config.optimizer.lr, config.total_steps * config.tokens_per_step
    speed = config.model.hidden_size / 128 * (1.25 if config.model.attention == "memory" else 1)
    loss = law(tokens, speed) + 1e-3 * config.seed
    final = {
        "val_loss": loss + math.log(rate / best_rate) ** 2,
        "test_loss": loss + 0.5 - rate,
        "test_bits_per_byte": 2,
    }
    # Before its decay a run is far above its final loss.
    records = [{"tokens": tokens // 2, "val_loss": 9, "test_loss": 9}, {"tokens": tokens} | final]
    run.mkdir(exist_ok=True)
    (run / "metrics.jsonl").write_text("".join(json.dumps(r | {"train_seconds": r["tokens"]}) + "\n" for r in records))
    (run / "config.json").write_text(config.model_dump_json())
    state = {"state": "failed", "diverged": True} if rate == 1 else {"state": "finished"}
    (run / "status.json").write_text(json.dumps({"format_version": 1, **state}))


def report_of(cli, sweep, best_rate=0.003):
    for stage in (sweep.open_trials, sweep.runs):
        for config in stage():
            finish(config, best_rate)
    sweep.write_index()
    cli("report", sweep.out, "--out", sweep.out / "report").ok()
    return (sweep.out / "report" / "report.html").read_text(), tables_in(sweep.out / "report")


def tables_in(report):
    return {path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in report.glob("tables/*.csv")}


def test_validation_chooses_and_the_test_text_is_reported(cli, tmp_path):
    sweep = sweep_of(tmp_path, seeds=[1, 2], grid={"optimizer.lr": [0.001, 0.003, 0.009, 1]})
    assert (len(sweep.open_trials()), sweep.runs()) == (8, [])
    page, tables = report_of(cli, sweep)
    names = [f"{name}-lr=0.003-seed{seed}" for name in ("standard", "ma") for seed in (1, 2)]
    assert ([run.run_path.name for run in sweep.runs()], sweep.open_trials()) == (names, [])
    assert [(row["winner"], row["diverged"]) for row in tables["tuning"]] == [("lr 0.003", "1")] * 2
    assert tables["runs"][0]["final test loss"] == f"{law(819_200) + 0.4985:.3f} ± 0.001"
    assert tables["efficiency"][0]["method"] == "within runs"
    assert "Warning" not in page
    assert "diverged" in (tmp_path / "report" / "figures" / "tuning-1.csv").read_text()

    wider = sweep_of(tmp_path, seeds=[1, 2], grid={"optimizer.lr": [3e-4, 1e-3, 3e-3, 1.0]})
    assert [config.optimizer.lr for config in wider.open_trials()] == [3e-4] * 2
    assert len(sweep_of(tmp_path, seeds=[1], grid=RATES, set={"train.steps": 9}).open_trials()) == 6


def test_the_report_warns_of_an_edge_and_of_unequal_tuning(cli, tmp_path):
    page, _ = report_of(cli, sweep_of(tmp_path, variants=[PAIR[0], PAIR[1] | {"grid": RATES}]), best_rate=0.1)
    assert "ma: The best lr, 0.009, is on the grid&#x27;s edge. Add higher values." in page
    assert "The baseline, standard, was tuned less than this variant: the numbers of points tried are 1 and 3" in page


def test_a_key_that_does_nothing_is_not_counted_as_tuning(tmp_path):
    grid = RATES | {"optimizer.table_lr_scale": [1, 10], "optimizer.muon_lr": [0.01, 0.02]}
    pinned = {"name": "pinned", "config": "ma_tiny", "set": {"optimizer.lr": 0.5, "optimizer.name": "muon"}}
    searches = sweep_of(tmp_path, variants=[*PAIR, pinned], grid=grid).searches()
    assert {name: len(search.scores) for name, search in searches.items()} == {"standard": 3, "ma": 6, "pinned": 4}


def test_keys_on_one_axis_move_together(tmp_path):
    trials = sweep_of(tmp_path, grid={"optimizer.embedding_lr_scale, optimizer.table_lr_scale": [3, 9]}).open_trials()
    scales = [(config.optimizer.embedding_lr_scale, config.optimizer.table_lr_scale) for config in trials]
    assert scales == [(3, 1), (9, 1), (3, 3), (9, 9)]


def test_a_variant_whose_points_all_diverge_is_left_out(cli, tmp_path):
    page, tables = report_of(cli, sweep_of(tmp_path, variants=[PAIR[0], PAIR[1] | {"grid": {"optimizer.lr": [1]}}]))
    assert "ma: Every point of the grid diverged" in page
    assert [row["variant"] for row in tables["runs"]] == ["standard"]


def test_a_ladder_compares_finished_runs(cli, tmp_path):
    budgets = [2048 * 100 * 2**n for n in range(4)]
    small = {"name": "small", "tokens": budgets[:1], "rates_from": "tiny", "set": {"model.hidden_size": 64}}
    sweep = sweep_of(tmp_path, seeds=[1, 2], grid=RATES, ladder=[{"name": "tiny", "tokens": budgets}, small])
    assert len(sweep.open_trials()) == 6
    _, tables = report_of(cli, sweep)
    assert len(sweep.runs()) == 20
    by_size = {row["variant"]: row for row in tables["efficiency"]}
    assert (by_size["ma, tiny"]["method"], by_size["ma, small"]["method"]) == ("finished runs", "within runs")
    # A straight line between budgets that are a factor of two apart gives 1.23 for the true 1.25.
    last = budgets[-1]
    chord = 2 ** ((law(last) - law(last, 1.25)) / (law(last / 2, 1.25) - law(last, 1.25)))
    assert by_size["ma, tiny"]["tokens"] == f"{chord:.2f}×"
    (fitted,) = tables["ladder"]
    assert fitted["tokens"] == "1.25×"
    assert float(fitted["compute multiplier"][:-1]) > 1.25, "MA also has no value projection"


def test_a_run_that_diverged_is_not_trained_again(cli, tmp_path):
    keys = {"variants": PAIR[:1], "set": {"optimizer.lr": 1}}
    finish(sweep_of(tmp_path, **keys).runs()[0])
    (tmp_path / "sweep.json").write_text(json.dumps(keys))
    outcome = cli("sweep", tmp_path / "sweep.json", "--out", tmp_path)
    assert (outcome.code, outcome.err.split(". ")[0]) == (1, "standard-seed42 diverged")


def test_a_finished_run_is_scored_again_if_the_validation_text_changes(tmp_path):
    finish(sweep_of(tmp_path).runs()[0])
    assert "train" not in sweep_of(tmp_path).outstanding()["standard-seed42"]
    with_grid = sweep_of(tmp_path, variants=[PAIR[0], PAIR[1] | {"grid": RATES}])
    assert "train" in with_grid.outstanding()["standard-seed42"]


def test_a_directory_does_not_depend_on_where_an_axis_is_written(tmp_path):
    scales = {"optimizer.embedding_lr_scale": [1, 3]}
    shared, own = (
        sweep_of(tmp_path, variants=[PAIR[0] | {"grid": grid}], grid=RATES | scales) for grid in ({}, scales)
    )
    assert shared.open_trials() == own.open_trials()


def test_efficiency_does_not_join_a_losing_trial_to_the_winners_budgets(cli, tmp_path):
    report_of(cli, sweep_of(tmp_path, grid=RATES, ladder=[{"name": "tiny", "tokens": [204_800, 409_600]}]))

    def efficiency(pattern):
        sides = [sorted(tmp_path.glob(f"{name}-{pattern}")) for name in ("standard", "ma")]
        return cli("efficiency", "--baseline", *sides[0], "--candidate", *sides[1], "--out", tmp_path / "e")

    efficiency("*lr=0.003*").ok()
    winners = json.loads((tmp_path / "e" / "efficiency.json").read_text())
    assert (winners["metric"], winners["warnings"]) == ("test", [])
    efficiency("*").refused("not seeds of one experiment", "optimizer.lr: 0.001 in")


def test_an_option_that_the_sweep_would_override_is_refused(cli, tmp_path):
    for option, message in (("optimizer.muon_lr=1", "its own grid"), ("train.steps=9", "its own ladder")):
        cli("sweep", "cpu_tuned", "--out", tmp_path / "out", "--set", option).refused(message)


@pytest.mark.parametrize("name", ["cpu_tuned", "ladder_h800", "cpu_ngrams", "ngrams_h800", "architectures_h800"])
def test_the_shipped_grids_are_equally_large_and_have_a_cost(cli, tmp_path, name):
    spec, path = load_spec(name)
    rungs = rungs_of(spec, path.parent, tmp_path)
    assert {len(rung.trials) for rung in rungs if "paper" not in rung.name} == {9}
    plan = json.loads(cli("plan", "--sweep", name, "--json").ok().out)
    runs = [
        *trials_of(rungs),
        *(run for rung in rungs for run in rung.runs_at(rung.trials[0].point if rung.trials else {})),
    ]
    assert plan["runs"] == len({run.run_dir for run in runs})
    assert all(rung["fits"] and rung["hours"] > 0 for rung in plan["rungs"])


@pytest.mark.thorough
def test_a_real_grid_outlives_a_divergence_and_a_kill(cli, tmp_path, prepared):
    Job(tmp_path, prepared, "model.vocab_size=400", "train.max_skipped_steps=2")
    spec = {
        "variants": [{"name": "a", "config": "small.json"}],
        "seeds": [1, 2],
        "grid": {"optimizer.lr": [1e30, 0.01]},
    }
    (tmp_path / "sweep.json").write_text(json.dumps(spec))
    out = tmp_path / "out"
    command = ["sweep", tmp_path / "sweep.json", "--out", out]
    with Running([([*PRETRAIN, *command], {})], tmp_path / "log") as running:
        running.until((out / "a-lr=0.01-seed1" / "status.json").exists)
        (launcher,) = running.children()
    launcher.wait(120)
    diverged = fingerprint_of(out / "a-lr=1e+30-seed1")
    outcome = cli(*command).ok()
    assert "is at lr 0.01" in outcome.out
    assert "on the grid's edge" in outcome.err
    assert fingerprint_of(out / "a-lr=1e+30-seed1") == diverged
    assert (out / "a-lr=0.01-seed2" / "export").is_dir()
    cli("report", out, "--out", tmp_path / "report").ok()
    tables = tables_in(tmp_path / "report")
    assert (tables["tuning"][0]["diverged"], tables["runs"][0]["seeds"]) == ("1", "2")
