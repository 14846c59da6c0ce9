import json
import math
import shutil

import pytest

from tests.support.runs import TOKENS, law, write_run


@pytest.fixture
def efficiency(cli, tmp_path):
    def run(baseline, candidate, *options):
        outcome = cli(
            "efficiency", "--baseline", *baseline, "--candidate", *candidate, "--out", tmp_path / "out", *options
        )
        return outcome, json.loads((tmp_path / "out" / "efficiency.json").read_text()) if outcome.code == 0 else None

    return run


def test_a_known_ratio_comes_back(efficiency, tmp_path):
    outcome, result = efficiency(
        [write_run(tmp_path / "a")], [write_run(tmp_path / "b", 1.42, preset="ma_tiny", seconds_a_step=2)]
    )
    assert outcome.out.startswith("The baseline ends at validation loss 2.9972")
    assert "only that it is at least 1.42×" in outcome.out
    assert f"train.tokens={result['settling_tokens']}" in outcome.out
    assert result["loss"] == pytest.approx(law(TOKENS[-1]))
    assert result["confirming_tokens"] == pytest.approx(TOKENS[-1] / 1.42, rel=1e-3)
    assert result["seconds_ratio"] == pytest.approx(0.71, rel=1e-3)
    assert result["flops_ratio"] == pytest.approx(1.42 * 8_749_056 / 8_355_840, rel=1e-3)
    assert [point["ratio"] for point in result["curve"]] == pytest.approx([1.42] * 50, rel=0.02)
    assert result["low"] is None
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".json", ".png", ".pdf", ".csv"}


def test_a_noisy_training_loss_is_smoothed(efficiency, tmp_path):
    runs = [[write_run(tmp_path / str(speed), speed, noise=0.02)] for speed in (1, 1.42)]
    assert efficiency(*runs, "--metric", "training")[1]["ratio"] == pytest.approx(1.42, rel=0.05)


def test_seeds_give_welchs_interval(efficiency, tmp_path):
    spread = [math.exp(offset) for offset in (-0.02, 0, 0.02)]
    sides = [
        [write_run(tmp_path / f"{speed}-{n}", speed * factor, f"seed={n}") for n, factor in enumerate(spread)]
        for speed in (1, 1.42)
    ]
    _, result = efficiency(*sides, "--loss", 3.1)
    reach = math.exp(2.776 * 0.02 * math.sqrt(2 / 3))
    assert (result["low"], result["high"]) == pytest.approx((1.42 / reach, 1.42 * reach), rel=2e-3)


def test_nothing_is_extrapolated(efficiency, tmp_path):
    slow, fast = write_run(tmp_path / "a"), write_run(tmp_path / "b", 1.42)
    efficiency([slow], [fast], "--loss", 2.95)[0].refused("Choose --loss from 2.9972")
    efficiency([slow], [fast], "--loss", "nan")[0].refused("Choose --loss")
    efficiency([slow], [write_run(tmp_path / "c", 100)])[0].refused("do not overlap")


def test_a_run_still_being_written_with_gaps(efficiency, tmp_path):
    run = write_run(tmp_path / "b", 1.42, "train.global_batch_size=8", state="running", data="b")
    lines = (run / "metrics.jsonl").read_text().splitlines()
    lines[99] = json.dumps({"step": 100, "tokens": 204_800, "loss": None, "val_loss": None})
    (run / "metrics.jsonl").write_text("\n".join(lines)[:-20])
    outcome, result = efficiency([write_run(tmp_path / "a")], [run])
    assert result["ratio"] == pytest.approx(1.42, rel=1e-3)
    for warning in ("has not finished", "not finite", "differ in data", "differ in batch"):
        assert warning in outcome.err


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",\r\n\r\n",
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("tokens,loss", '"Tokens", Loss ') + "900000,nan\n901000,\n",
        lambda text: text.replace("819200,", '"819,200",'),
    ],
)
def test_another_trainers_csv(efficiency, tmp_path, form):
    for name, speed in (("a", 1), ("b", 1.42)):
        text = "tokens,loss\n" + "".join(f"{tokens},{law(tokens, speed)}\n" for tokens in TOKENS)
        (tmp_path / f"{name}.csv").write_text(form(text), encoding="utf-8", newline="")
    _, result = efficiency([tmp_path / "a.csv"], [tmp_path / "b.csv"])
    assert (result["ratio"], result["baseline_tokens"], result["flops_ratio"]) == (
        pytest.approx(1.42, rel=1e-4),
        pytest.approx(819_200),
        None,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,loss\n1,2\n", "Its columns are: step, loss"),
        ("tokens;loss\n1;2,5\n", "line 2"),
        ("tokens,loss\n1,000,2.5\n", "comma inside"),
        ("", "column"),
        ("tokens;loss\n500;3\n32.000;2.5\n", "line 3: 32.000 is ambiguous"),
        ("tokens,a - loss,b - loss\n1,2,3\n", "several losses"),
    ],
)
def test_a_bad_csv(efficiency, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    efficiency([tmp_path / "a.csv"], [tmp_path / "a.csv"])[0].refused(message)


@pytest.mark.parametrize(
    ("settings", "options", "difference"),
    [
        (["model.hidden_size=64"], {}, "model.hidden_size: 128 in b1, 64 in b2"),
        (["optimizer.beta2=0.9"], {}, "optimizer.beta2"),
        (["data.mask_documents=true"], {}, "data.mask_documents"),
        (["train.steps=77"], {}, "train.tokens"),
        (["validation.tokens=999"], {}, "validation.tokens"),
        ([], {"data": "b"}, "data fingerprint"),
    ],
)
def test_only_seeds_are_pooled(efficiency, tmp_path, settings, options, difference):
    pair = [write_run(tmp_path / "b1", 1.4), write_run(tmp_path / "b2", 1.5, "seed=2", *settings, **options)]
    efficiency([write_run(tmp_path / "a")], pair)[0].refused("not seeds of one experiment", difference)


def test_settings_without_effect_do_not_keep_seeds_apart_and_a_copy_is_no_seed(efficiency, tmp_path):
    neutral = ["seed=2", "train.micro_batch_size=1", "optimizer.muon_lr=1", "data.path=moved", "model.head_dim=32"]
    base, first = write_run(tmp_path / "a"), write_run(tmp_path / "b1", 1.4)
    assert efficiency([base], [first, write_run(tmp_path / "b2", 1.5, *neutral)])[1]["warnings"] == []
    efficiency([base], [first, shutil.copytree(first, tmp_path / "copy")])[0].refused("one is a copy")


def test_an_earlier_releases_finished_run_that_had_diverged(efficiency, tmp_path):
    run = write_run(tmp_path / "b", 1.4)
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    records[389:] = [record | {"loss": None, "skipped": True} for record in records[389:]]
    (run / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    efficiency([write_run(tmp_path / "a")], [run])[0].refused("diverged at step 390")


def test_a_finished_runs_cut_metrics_do_not_pass_for_its_end(efficiency, tmp_path):
    run = write_run(tmp_path / "b", 1.4)
    (run / "metrics.jsonl").write_text("".join((run / "metrics.jsonl").read_text().splitlines(True)[:300]))
    efficiency([write_run(tmp_path / "a")], [run])[0].refused("ends at step 300, but the run finished at step 400")


CHARTS = {
    "wandb": (
        '"Step","val_loss 2 - val_loss","val_loss 2 - val_loss__MIN","val_loss 2 - _step"',
        '"{0}","{1}","9","7"',
    ),
    "wandb, training": ('"train/global_step","my eval - train/loss","my eval - train/loss__MAX"', '"{0}","{1}","9"'),
    "tensorboard": ("Wall time,Step,Value", "1700000000.5,{0},{1}"),
}


@pytest.mark.parametrize("chart", CHARTS)
def test_an_exported_chart_is_read_given_the_tokens_in_a_step(efficiency, tmp_path, chart):
    header, row = CHARTS[chart]
    for name, size, speed in (("a", 2048, 1), ("b", 4096, 1.42)):
        rows = [row.format(step, law(step * size, speed)) for step in range(1, 819_200 // size + 1)]
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *rows]))
    sides = [tmp_path / "a.csv"], [tmp_path / "b.csv"]
    efficiency(*sides)[0].refused("add --tokens-per-step N")
    _, result = efficiency(*sides, "--tokens-per-step", 2048, "--tokens-per-step", 4096)
    assert result["ratio"] == pytest.approx(1.42, rel=2e-3)
    assert result["metric"] == ("training" if "training" in chart else "validation")


def test_one_budget_gives_a_bound_or_no_ratio_at_all(efficiency, tmp_path):
    slow, fast = write_run(tmp_path / "a"), write_run(tmp_path / "b", 1.25)
    assert "at most 0.80×" in efficiency([fast], [slow])[0].out
    for outcome, result in (
        efficiency([slow], [fast], "--loss", 3.1),
        efficiency([slow], [write_run(tmp_path / "c", 1.25, state="stopped")]),
    ):
        assert ("×" in outcome.out, result["bound"]) == (False, None)


def test_losses_on_different_scales_are_not_compared(efficiency, tmp_path):
    base = write_run(tmp_path / "a")
    efficiency([base], [write_run(tmp_path / "b", data="b", tokenizer="u")])[0].refused("bits per byte")
    efficiency([base], [write_run(tmp_path / "c", 1.1, "validation.tokens=64")])[0].refused("different text")
    efficiency([base], [write_run(tmp_path / "d", data="b")], "--metric", "training")[0].refused("different text")


@pytest.mark.parametrize(
    "rows",
    [
        "run,tokens,val_loss\na,1000,6\na,2000,5\nb,3000,7\nb,4000,4\n",
        "tokens,val_loss\n1000,6\n2000,5\n1000,7\n2000,4\n",
        "tokens,val_loss\n1000,6\n1000,7\n2000,5\n2000,4\n",
    ],
)
def test_a_file_of_several_runs_is_refused(efficiency, tmp_path, rows):
    (file := tmp_path / "runs.csv").write_text(rows)
    efficiency([file], [write_run(tmp_path / "a")])[0].refused("holds several runs")
