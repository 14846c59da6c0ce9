"""Real ranks that fail, die, stall or are told to stop."""

import signal

import pytest

from tests.support.commands import FAULTY, is_gone, wait_for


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
    assert f"Rank {victim} {message}" in outcome.err
    wait_for(lambda: all(map(is_gone, everyone)), 30)
