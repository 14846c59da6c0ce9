"""What the large presets are calculated to reach on 64 H800s, and the advice that leads to such layouts."""

import json
import shlex

import pytest


@pytest.fixture
def plan(cli):
    def run(preset, *options):
        return json.loads(
            cli("plan", "--config", preset, "--gpus", 64, "--host-memory", 2048, "--json", *options).ok().out
        )

    return run


def test_8b(plan):
    ma, standard, fp8 = plan("ma_8B"), plan("std_8B"), plan("ma_8B", "--set=train.precision=fp8")
    assert standard["parameters"]["total"] == 8_030_261_248, "Llama 3's"
    assert ma["fits"] and standard["fits"] and fp8["fits"]
    assert ma["prediction"]["mfu"] >= 0.47
    assert standard["tokens_per_second"] <= ma["tokens_per_second"] <= fp8["tokens_per_second"] / 1.3


def test_128k_fits_without_recomputing_blocks(plan, cli):
    assert json.loads(cli("config", "--config", "ma_8B_128K").ok().out)["train"]["activation_checkpointing"] is not True
    assert plan("ma_8B_128K")["fits"]


def test_70b(plan):
    found = plan("ma_70B")
    assert found["fits"] and found["prediction"]["mfu"] >= 0.4
    assert plan("std_70B")["parameters"]["total"] == 70_553_706_496, "Llama 3's"


@pytest.mark.parametrize(
    ("preset", "setting"), [("ma_70B", "parallel.sharding=optimizer"), ("ma_8B_128K", "parallel.context=1")]
)
def test_the_advice_for_a_layout_that_does_not_fit_works(plan, preset, setting):
    found = plan(preset, f"--set={setting}")
    assert not found["fits"]
    assert plan(preset, f"--set={setting}", *shlex.split(found["advice"].splitlines()[1]))["fits"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["parallel.context=3"], ("parallel.context 3 does not divide the 64 ranks", "1, 2, 4, 8, 16 or 32")),
        (["parallel.context=16", "parallel.tensor=4"], ("the 8 heads", "1, 2, 4 or 8")),
        (["parallel.sharding=hybrid", "parallel.tensor=16"], ("Set it to 'full'",)),
        (["train.activation_checkpointing=some"], ("selective",)),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_would(cli, settings, words):
    cli("plan", "--config", "ma_8B", "--gpus", 64, *(f"--set={setting}" for setting in settings)).refused(*words)
