"""The script behind `make gpu-check`, on a CPU."""

import runpy
import sys
import time
from contextlib import suppress

import psutil
import pytest

from pretrain.config.layout import Layout, layout_for
from pretrain.config.load import load_config
from tests.support.commands import ROOT, Job, is_gone, run, wait_for

SCRIPT = ROOT / "tools" / "gpu_check.py"
LEAVES_A_CHILD = "import subprocess, time; print(subprocess.Popen(['sleep', '600']).pid, flush=True); time.sleep(600)"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(SCRIPT))


def test_a_part_that_hangs_is_ended_with_its_children(script, tmp_path):
    part = script["Part"]("hangs", 5, [sys.executable, "-c", LEAVES_A_CHILD])
    result = script["run"](part, time.monotonic(), tmp_path / "log")
    assert result.verdict == "OUT OF TIME"
    assert "KeyboardInterrupt" in result.log
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(result.log.split()[0]))
        wait_for(lambda: is_gone(child), 30)


def test_the_last_deadline_is_within_nine_minutes(script, tmp_path):
    deadlines = [part.deadline for part in script["parts"](tmp_path, "ma_tiny", 1, tmp_path)]
    assert deadlines == sorted(deadlines) and deadlines[-1] < 9 * 60


def test_decoding_is_not_measured_on_the_random_tokens_that_train(script, tmp_path):
    parts = script["parts"](tmp_path / "random.json", "ma_tiny", 1, tmp_path)
    assert [part.name for part in parts if "ma_tiny" in part.command] == ["recall", "inference"]


@pytest.mark.parametrize(
    ("gpus", "layout"), [(8, Layout(2, 4, 8, 8)), (2, Layout(2, 1, 8, 8)), (1, Layout(1, 1, 4, 8))]
)
def test_it_trains_the_presets_own_layout_where_the_gpus_allow(script, tmp_path, gpus, layout):
    preset = load_config("ma_2048_20B")
    config = script["for_this_node"](preset, gpus, tmp_path)
    assert (layout_for(config, gpus), config.model, config.train.compile) == (layout, preset.model, True)


@pytest.mark.slow
def test_it_goes_on_after_a_failure_and_reports_both_steps(tmp_path, corpus):
    options = ["--cpu", "--config", Job(tmp_path, corpus).config, "--out", tmp_path / "out"]
    breaks_the_tests = {"PYTEST_ADDOPTS": "--no-such-option"}
    outcome = run([sys.executable, SCRIPT, *options, "--only", "train", "tests", "doctor"], env=breaks_the_tests)
    assert (outcome.code, outcome.out) == (1, (tmp_path / "out" / "report.txt").read_text())
    assert outcome.err.split() == ["train:", "ok", "tests:", "FAILED", "doctor:", "ok"]
    for phrase in ("\nmeasured  ", "predicted from this node's speeds", "Attention uses", "--no-such-option"):
        assert phrase in outcome.out
