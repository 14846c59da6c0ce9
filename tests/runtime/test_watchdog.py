"""Real ranks that fail, die, stall or are told to stop."""

import pickle
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import FAULTY, is_gone, run, wait_for
from tests.support.wandb_files import wandb_alerts


@pytest.mark.slow
def test_signals_save_and_stop_every_rank_at_one_step(job, undisturbed):
    for number, to_one_rank in ((signal.SIGTERM, False), (signal.SIGUSR1, True), (signal.SIGINT, False)):
        target = job.step() + 3
        with job.start("checkpoint.every_steps=0") as running:
            running.until(lambda: job.step() >= target)  # noqa: B023
            receiver = running.children()[1] if to_one_rank else running.processes[0]
            receiver.send_signal(number)
            receiver.send_signal(number)
            assert f"on {number.name}" in running.finish().ok().err
        assert (job.status()["state"], max(job.checkpoints())) == ("interrupted", job.step())
    job.run(ranks=2).ok()
    job.assert_same_as(undisturbed)


def test_one_ranks_error_ends_the_job_with_that_error(job):
    with job.start_ranks(ranks=3, program=FAULTY, env={"FAULT": "raise", "FAULT_STEPS": "[3]"}) as running:
        running.until(lambda: job.step() >= 2)
        outcome = running.finish(60)
    assert (outcome.code, outcome.err.count("Traceback"), job.status()["state"]) == (1, 1, "failed")
    assert "Rank 1 on" in outcome.err
    assert "the planted fault" in outcome.err
    (event,), (folder,) = job.events(), job.path.glob("crashes/*")
    assert (event["kind"], event["nodes"], "the planted fault" in event["text"]) == (
        "crash",
        [socket.gethostname()],
        True,
    )
    assert ["in step" in (folder / f"stacks_{rank}.txt").read_text() for rank in range(3)] == [True, False, True]
    assert all(pickle.loads((folder / f"flight_{rank}").read_bytes())["entries"] for rank in range(3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hang", "hang, and the others look busy"])
def test_a_rank_that_hangs_is_the_one_that_the_others_wait_for(job, kind):
    fault = {"FAULT": kind, "FAULT_STEPS": "[3]", "SLURMD_NODENAME": "n7"}
    with job.start_ranks("train.stall_minutes=0.1", "wandb.mode=offline", program=FAULTY, env=fault) as running:
        assert "Rank 1 on n7 hangs" in running.finish(60).err
    assert "in faulty" in next(job.path.glob("crashes/*/stacks_1.txt")).read_text()
    analysis = run([Path(sys.executable).with_name("torchfrtrace"), *job.path.glob("crashes/*"), "--prefix", "flight_"])
    assert "missing ranks: {1}" in analysis.ok().err
    assert [(alert.level, "Rank 1 on n7" in alert.text) for alert in wandb_alerts(job.path)] == [("ERROR", True)]


@pytest.mark.slow
def test_a_rank_that_no_thread_can_report_still_ends(job):
    with job.start_ranks(program=FAULTY, env={"FAULT": "spin with the GIL", "FAULT_STEPS": "[3]"}) as running:
        outcome = running.finish(120)
    assert (outcome.code, "in faulty" in outcome.err) == (-signal.SIGPROF, True)


@pytest.mark.slow
def test_the_loss_of_the_whole_first_node_is_reported_from_another(job):
    with job.start_ranks("train.steps=5000", ranks=3, nodes=["n1", "n1", "n2"]) as running:
        running.until(lambda: job.step() >= 2)
        for process in running.processes[1::-1]:
            process.send_signal(signal.SIGSTOP)
        for process in running.processes[:2]:
            process.kill()
        assert "Rank 0 on n1 died" in running.finish(60).err
    assert [(event["kind"], event["nodes"]) for event in job.events()] == [("crash", ["n1"])]


@pytest.mark.slow
def test_a_rank_that_is_paused_again_and_again_is_named_as_slow(job, cli):
    with job.start("train.steps=100000", "checkpoint.every_steps=0", "validation.every_steps=0") as running:
        running.until(lambda: job.step() >= 2)
        victim, deadline = running.children()[1], time.monotonic() + 90
        while not (job.events() and "slow_ranks" in job.metrics()[-2]["seconds"]) and time.monotonic() < deadline:
            victim.suspend()
            time.sleep(0.6)
            victim.resume()
            time.sleep(0.05)
        assert f"Rank 1 on {socket.gethostname()} is slow" in cli("status", job.path).ok().out
        assert [(event["kind"], event["ranks"]) for event in job.events()] == [("slow_node", [1])]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("ESTALE", 1), ("EACCES", 2)])
def test_only_a_lasting_file_error_counts_as_the_users(job, fault, code):
    with job.start_ranks(program=FAULTY, env={"FAULT": fault, "FAULT_STEPS": "[2]"}) as running:
        outcome = running.finish()
    assert (outcome.code, outcome.err.count("a/file"), outcome.err.count("Traceback")) == (code, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "does not respond")])
def test_a_dead_or_stalled_rank_ends_the_job_and_leaves_no_process(job, victim, number, message):
    with job.start("train.steps=5000", "train.stall_minutes=0.1", "wandb.mode=offline") as running:
        running.until(lambda: job.step() >= 2 and any(job.path.glob("wandb/*/*.wandb")))
        ranks = running.children()
        everyone = [*ranks, *(child for rank in ranks for child in rank.children(recursive=True))]
        ranks[victim].send_signal(number)
        outcome = running.finish(60)
    assert outcome.code == 1
    assert f"Rank {victim} on {socket.gethostname()} {message}" in outcome.err
    assert [event["kind"] for event in job.events()] == ["crash"]
    assert [file.name for file in job.path.glob("crashes/*/stacks_*")] == [f"stacks_{1 - victim}.txt"]
    wait_for(lambda: all(map(is_gone, everyone)), 30)
