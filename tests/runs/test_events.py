"""Events, the user's alert command, and the judging of slow ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pretrain.config.load import read_config
from pretrain.runs import alerts
from pretrain.runs.events import Events, read_events
from pretrain.runs.slow_ranks import SlowRanks
from tests.support.commands import Job, run

AWKWARD = "$(touch made) `touch made`; \"a\" 'b' %s\n\0é"


def test_the_command_gets_the_text_as_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my alert.py").write_text(
        "import json, os, sys\n"
        "json.dump([sys.argv[1:], os.environ['PRETRAIN_EVENT_TEXT'], json.load(sys.stdin)], open('got', 'w'))"
    )
    monkeypatch.setenv("PRETRAIN_ALERT_COMMAND", f"{sys.executable} 'my alert.py' $PRETRAIN_EVENT_TEXT")
    events = Events(tmp_path)
    events.add("spike", AWKWARD, step=3)
    events.finish()
    (event,) = read_events(tmp_path)
    assert json.loads((tmp_path / "got").read_text()) == [["$PRETRAIN_EVENT_TEXT"], AWKWARD.replace("\0", ""), event]
    assert (event["text"], event["step"], (tmp_path / "made").exists()) == (AWKWARD, 3, False)


@pytest.mark.parametrize(
    ("command", "warning"),
    [("false", "exit code 1"), ("no-such", "not be run"), ("'", "not be run"), ("sleep 99", "ended")],
)
def test_a_failing_command_is_only_a_warning(tmp_path, monkeypatch, messages, command, warning):
    monkeypatch.setenv("PRETRAIN_ALERT_COMMAND", command)
    monkeypatch.setattr(alerts, "COMMAND_SECONDS", 0.2 if "sleep" in command else 60)
    events = Events(tmp_path)
    events.add("end", "text")
    events.finish()
    assert (warning in messages.text, len(read_events(tmp_path))) == (True, 1)


def test_an_event_that_cannot_be_written_is_kept_and_a_torn_line_passed_over(tmp_path):
    events = Events(folder := tmp_path / "run")
    events.add("disk", "first")
    folder.mkdir()
    (folder / "events.jsonl").write_text('[]\n{"time": "20')
    events.add("end", "second")
    assert [event["text"] for event in read_events(folder)] == ["first", "second"]


def judged(steps, extra):
    """Sixteen ranks with steps of a second, and noisy times."""
    rng, judge = np.random.default_rng(0), SlowRanks()
    for step in range(steps):
        judge.add(rng.normal(0.5, 0.05, (16, 2)) + extra(step), 1.0)
    return judge


def delay(ranks, kind, seconds):
    times = np.zeros((16, 2))
    times[ranks, kind] = seconds
    return times


@pytest.mark.parametrize("is_work_uneven", [False, True])
def test_long_documents_make_a_gpu_look_slow_only_in_short_windows(is_work_uneven):
    """Attention is three quarters of the work in a sequence that is one document."""
    rng, judge, changes = np.random.default_rng(0), SlowRanks(is_work_uneven), 0
    for _ in range(3000):
        times = 5 + 15 * np.square(rng.dirichlet([0.1] * 8, 8)).sum(axis=1, keepdims=True)
        changes += judge.add(times, times.max())
    assert (changes == 0) == is_work_uneven


def test_the_job_script_goes_on_when_its_log_cannot_be_written(tmp_path, corpus):
    job = Job(tmp_path, corpus)
    (tmp_path / "config.json").write_text(read_config(job.config).model_dump_json())
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "pretrain.cli.requeue", "before", tmp_path, "3"]
        done = subprocess.run(command, stdout=full, stderr=full, env=os.environ | {"SLURM_JOB_ID": "1"})
    assert (done.returncode, (tmp_path / "progress.json").exists()) == (0, True)


def test_a_sound_node_says_so_through_a_pipe(tmp_path, corpus):
    (tmp_path / "config.json").write_text(read_config(Job(tmp_path, corpus).config).model_dump_json())
    outcome = run([sys.executable, "-m", "pretrain.cli.requeue", "check", tmp_path], env={"SLURMD_NODENAME": "n7"})
    assert outcome.ok().out == "n7 passes with 0 GPUs\n"


def test_only_a_lasting_delay_names_ranks():
    assert judged(500, lambda _: 0).slow == {}
    assert judged(10, lambda step: delay(3, 0, 30) * (step == 7)).slow == {}
    assert judged(10, lambda _: delay(3, 1, 0.4)).slow == {3: pytest.approx(0.4, abs=0.07)}
    assert list(judged(10, lambda _: delay(slice(8, 16), 0, 0.4)).slow) == list(range(8, 16)), "one of two nodes"
    assert judged(20, lambda step: delay(3, 0, 0.4) * (step < 12)).slow == {}


def test_the_wait_is_taken_from_the_phase_where_it_landed():
    judge = judged(10, lambda _: delay(3, 0, 0.4))
    found = judge.blame({"rows": 2.1, "backbone": 0.1, "data": 0.01}, delay(3, 0, 2.05))
    assert found == pytest.approx({"rows": 0.075, "backbone": 0.075, "data": 0.01, "slow_ranks": 2.05})
