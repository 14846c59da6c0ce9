import os
import shutil
import signal

import pytest

from pretrain.common.errors import UserError
from pretrain.runs.lock import LEASE_SECONDS, RunLock, is_locked


def test_a_second_job_in_a_live_run_is_refused(job):
    with job.start("train.steps=9000", ranks=1) as running:
        running.until(job.step)
        job.run("train.steps=9000").refused("is in use by process")
        running.processes[0].send_signal(signal.SIGTERM)
        running.finish().ok()


def test_a_requeued_job_reclaims_its_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = RunLock(tmp_path)
    with pytest.raises(UserError, match="Slurm job 7"):
        RunLock(tmp_path)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    RunLock(tmp_path).release()
    with pytest.raises(UserError, match="taken over"):
        first.require_held()
    first.release()


def test_a_lock_that_is_not_renewed_lapses(tmp_path):
    first = RunLock(tmp_path)
    (claim,) = (tmp_path / "lock").iterdir()
    os.utime(claim, (0, claim.stat().st_mtime - LEASE_SECONDS - 1))
    second = RunLock(tmp_path)
    first.release()
    second.require_held()
    second.release()


def test_a_copy_of_a_live_run_is_free(tmp_path):
    first = RunLock(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert (is_locked(tmp_path / "a"), is_locked(tmp_path / "b")) == (True, False)
    RunLock(tmp_path / "b").release()
    first.require_held()
    first.release()
