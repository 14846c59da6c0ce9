"""The launchers, and what is refused before any heavy work."""

import os
import shutil
import signal
import socket
import sys

import psutil
import pytest

from pretrain.config.layout import layout_for
from pretrain.data.run_data import RunData
from pretrain.errors import UserError
from pretrain.parallel.device import Device
from pretrain.runs.lock import LEASE_SECONDS, RunLock
from pretrain.runtime.rank_info import RankInfo, rank_environment
from pretrain.train import preflight
from tests.support.commands import BIN, PRETRAIN, Running, free_port, run
from tests.support.small import small_config, write_random_corpus


@pytest.mark.slow
def test_two_nodes_under_the_deepspeed_launcher(job, undisturbed):
    (hosts := job.folder / "hosts").write_text("one slots=1\ntwo slots=1\n")
    launcher = [
        BIN / "deepspeed",
        "--hostfile",
        hosts,
        "--no_ssh",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    ]
    nodes = [([*launcher, "--node_rank", node, "launch/pretrain.py", *job.arguments()], {}) for node in range(2)]
    with Running(nodes, job.folder / "log") as running:
        running.until(lambda: job.step() > 5)
        family = psutil.Process(running.processes[1].pid).children(recursive=True)
        next(child for child in family if "RANK" in child.environ()).send_signal(signal.SIGUSR1)
        assert "on SIGUSR1" in running.finish().ok().err
    with Running(nodes, job.folder / "log") as running:
        running.finish().ok()
    job.assert_same_as(undisturbed)


def test_a_mistake_under_the_deepspeed_launcher_is_said_once(job):
    launcher = [BIN / "deepspeed", "--num_accelerators", 2, "--master_port", free_port(), "launch/pretrain.py"]
    with Running([([*launcher, *job.arguments("optimizer.lrr=1")], {})], job.folder / "log") as running:
        running.finish().refused("Did you mean optimizer.lr?")


def test_missing_data_prints_the_command_that_makes_it(tmp_path):
    run([*PRETRAIN, "train", "--config", "ma_tiny", "--ranks", 2], cwd=tmp_path).refused(
        "pretrain prepare --config ma_tiny"
    )
    assert not any(tmp_path.iterdir())


def test_a_missing_compiler(job):
    job.run(ranks=2, env={"CXX": "no-such-compiler"}).refused("C++ compiler", "parallel.offload_tables=false")
    assert not job.path.exists()


def test_a_busy_port(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        environment = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": str(port)}
        run([sys.executable, "-m", "pretrain.cli.rank", *job.arguments()], env=environment).refused(
            port, "--master_port"
        )
    assert not job.path.exists()


def test_a_model_too_large_for_the_machine_gets_advice(job):
    job.run("model.vocab_size=4e8", "model.num_layers=500").refused("GiB of host memory")
    assert not job.path.exists()


def test_an_id_outside_the_vocabulary_is_caught_before_the_first_step(job, tmp_path):
    job.run(f"data.path={write_random_corpus(tmp_path / 'wide', vocab_size=302)}").refused("token ID 301")
    assert job.step() == 0


def test_flash_attention_cannot_be_forced_on_a_cpu(job):
    job.run("train.attention_kernel=flash").refused("needs a CUDA device")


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


def test_slurm_gives_the_place_and_the_threads(monkeypatch):
    slurm = {"PROCID": "9", "STEP_NUM_TASKS": "16", "LOCALID": "1", "STEP_NUM_NODES": "2", "CPUS_PER_TASK": "12"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("MASTER_ADDR", "node1")
    monkeypatch.delenv("MASTER_PORT", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    assert RankInfo.from_environment() == RankInfo(9, 16, 1, "node1")
    assert rank_environment(8)["OMP_NUM_THREADS"] == "12"
    for name, value in {"STEP_NUM_TASKS": "1", "STEP_NUM_NODES": "1", "CPUS_PER_TASK": "96"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert rank_environment(8)["OMP_NUM_THREADS"] == "12", "eight ranks share an interactive shell's one task"


def test_gpus_that_torch_cannot_use_are_an_error(monkeypatch):
    monkeypatch.setattr(preflight, "has_gpu_driver", lambda: True)
    with pytest.raises(UserError, match="cannot use the GPUs"):
        preflight.check_machine(small_config(), layout_for(small_config(), 1), Device(0), 1)


def test_prepared_data_without_its_tokenizer_is_refused(prepared, tmp_path):
    shutil.copytree(prepared, tmp_path / "copy", ignore=shutil.ignore_patterns("tokenizer"))
    with pytest.raises(UserError, match="lost its tokenizer"):
        RunData(small_config(f"data.path={tmp_path / 'copy'}", "model.vocab_size=400"))
