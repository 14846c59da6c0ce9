import json

import pytest

from pretrain.model.spec.counts import count_parameters
from pretrain.study.rungs import rungs_of
from pretrain.study.spec import load_spec
from tests.support.commands import Job, fingerprint_of
from tests.support.tasks import ROWS, write_tasks

ONE = {"variants": [{"name": "a", "config": "ma_tiny"}]}


@pytest.mark.slow
def test_a_sweep_runs_once_and_goes_on_past_a_failure(cli, tmp_path, prepared):
    Job(tmp_path, prepared, "model.vocab_size=400")
    variants = [
        {"name": "broken", "config": "small.json", "set": {"train.attention_kernel": "flash"}},
        {"name": "../V = M", "config": "small.json", "set": {"model.value_source": "none"}},
    ]
    spec = {"variants": variants, "seeds": [5], "eval": {"tasks": ["piqa"]}}
    (tmp_path / "sweep.json").write_text(json.dumps(spec))
    command = ["sweep", tmp_path / "sweep.json", "--out", tmp_path / "out", "--data", write_tasks(tmp_path / "tasks")]
    outcome = cli(*command)
    assert (outcome.code, "did not finish: broken-seed5." in outcome.err) == (1, True)
    run = tmp_path / "out" / "V_M-seed5"
    assert json.loads((run / "export" / "config.json").read_text())["value_source"] == "none"
    assert "piqa" in json.loads((run / "eval" / "eval.json").read_text())["results"]

    before = fingerprint_of(run)
    cli(*command)
    assert fingerprint_of(run) == before
    assert "V_M-seed5: train, export, eval" in cli(*command, "--dry-run", "--set", "train.steps=9").out
    assert "V_M-seed5: done" in cli(*command, "--dry-run", "--set", "train.micro_batch_size=1").out
    cli(*command, "--set", "seed=1").refused("its own seeds")
    with (tmp_path / "tasks" / "piqa" / "validation.jsonl").open("a") as more:
        more.write(json.dumps(ROWS["piqa/validation"]))
    assert "V_M-seed5: eval\n" in cli(*command, "--dry-run").out
    (tmp_path / "sweep.json").write_text(json.dumps(spec | {"eval": {"tasks": ["arc_easy"]}}))
    assert "V_M-seed5: eval\n" in cli(*command, "--dry-run").out
    page = cli("report", tmp_path / "out", "--out", tmp_path / "report").ok().out.strip()
    assert "broken-seed5 is left out" in (tmp_path / page).read_text()


@pytest.mark.parametrize(("name", "count"), [("paper_main", 10), ("paper_ablations", 15), ("cpu", 24)])
def test_the_shipped_sweeps(cli, tmp_path, name, count):
    assert cli("sweep", name, "--out", tmp_path, "--dry-run", "--nodes", 1).ok().out.count("\nsrun ") == count


def test_the_matched_standard_model_has_mas_size(tmp_path):
    spec, path = load_spec("cpu")
    sizes = {
        rung.name: count_parameters(rung.runs_at({})[0].model.architecture).total
        for rung in rungs_of(spec, path.parent, tmp_path)
    }
    assert sizes["standard_matched"] == pytest.approx(sizes["ma"], rel=0.005)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            {"variants": [{"name": "a b", "config": "ma_tiny"}, {"name": "a/b", "config": "ma_tiny"}]},
            "share a directory",
        ),
        ({"variants": [{"name": "a", "config": "ma_tiny", "seed": [1]}]}, "Did you mean variants.seeds?"),
        ({"variants": [{"name": "a", "config": "ma_tiny"}], "baseline": "b"}, "not a variant's name"),
        ({"variants": [{"name": "a", "config": "ma_tiny", "set": {"data.path": "nowhere"}}]}, "pretrain prepare"),
        (ONE | {"grid": {"optimizer.lrr": [1, 2]}}, "unknown key optimizer.lrr. Did you mean optimizer.lr?"),
        (ONE | {"grid": {"optimizer.lr": [1, -1]}}, "optimizer.lr should be greater than 0"),
        (ONE | {"grid": {"optimizer.lr": []}}, "at least 1 item"),
        (ONE | {"grid": {"optimizer.lr": 0.1}}, "valid list"),
        (ONE | {"grid": {"train.global_batch_size": [8, 64]}}, "the longest would win"),
        (
            ONE
            | {"grid": {"optimizer.lr": [1, 2]}}
            | {"ladder": [{"name": name, "tokens": [1], "set": {"optimizer": {"lr": 3}}} for name in "ab"]},
            "the grid of a would override it",
        ),
        (ONE | {"grid": {"seed": [1, 2]}}, "cannot search seed"),
        (ONE | {"grid": {"train.steps": [1, 2]}}, "cannot search train.steps"),
        (ONE | {"grid": {"optimizer.lr": [1], "optimizer.eps,optimizer.lr": [1]}}, "on two axes"),
        (ONE | {"grid": {"optimizer.lr": [1]}, "set": {"validation.every_steps": 0}}, "chooses by validation loss"),
        (
            ONE | {"grid": {f"optimizer.{key}": list(range(1, 1001)) for key in ("lr", "eps", "clip")}},
            "has 1,000,000,000 runs, but a sweep has at most 10,000",
        ),
        (ONE | {"ladder": [{"name": "a", "tokens": [1], "rates_from": "a"}]}, "not the name of a size before"),
        (
            ONE | {"ladder": [{"name": "a", "tokens": [1]}, {"name": "b", "tokens": [1], "set": {"model.width": 1}}]},
            "unknown key model.width",
        ),
    ],
)
def test_a_bad_sweep_starts_nothing(cli, tmp_path, spec, message):
    (tmp_path / "sweep.json").write_text(json.dumps(spec))
    cli("sweep", tmp_path / "sweep.json", "--out", tmp_path / "out").refused(message)
    assert not (tmp_path / "out").exists()
