"""Starting ranks under the real `deepspeed` launcher and `torchrun`, and under Slurm's variables."""

import os
import shlex
import signal
import socket
import sys

import psutil
import pytest

from pretrain.runtime.rank_info import RankInfo, rank_environment
from tests.support.commands import BIN, Running, free_port, is_gone, run, wait_for
from tests.support.plugins import MODEL_PARTS, TRAINING_PARTS, edit, write_example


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


@pytest.mark.thorough
def test_a_plugin_that_imports_torch_under_the_deepspeed_launcher(job):
    plugin = write_example(job.folder / "idea.py")
    edit(plugin, "def register", "import torch\nprint('threads', torch.get_num_threads(), flush=True)\ndef register")
    launcher = [
        "env",
        "-u",
        "OMP_NUM_THREADS",
        BIN / "deepspeed",
        "--num_accelerators",
        2,
        "--master_port",
        free_port(),
    ]
    arguments = job.arguments(f"plugins={plugin}", "train.steps=3", *MODEL_PARTS, *TRAINING_PARTS)
    with Running([([*launcher, "launch/pretrain.py", *arguments], {})], job.folder / "log") as running:
        log = running.finish().ok().err
    assert (job.step(), log.count(f"threads {rank_environment(2)['OMP_NUM_THREADS']}\n")) == (3, 2)


def under_torchrun(folder, threads, *words):
    port = free_port()
    launcher = [BIN / "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port, *words]
    setting = [f"OMP_NUM_THREADS={threads}"] if threads else ["-u", "OMP_NUM_THREADS"]
    with Running([(["env", *setting, *launcher], {})], folder / "log") as running:
        return running.finish().ok().err


@pytest.mark.slow
@pytest.mark.parametrize(("users", "threads"), [(None, 3), (1, 1)])
def test_torchruns_one_thread_gives_way_and_the_users_does_not(job, users, threads):
    (script := job.folder / "six_cores.py").write_text(
        "import os\nos.sched_getaffinity = lambda _: set(range(6))\nfrom pretrain.cli.rank import main\nmain()\n"
    )
    log = under_torchrun(job.folder, users, script, *job.arguments("train.steps=2"))
    assert (job.step(), f"threads per rank {threads}" in log) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(("users", "wrapper", "kept"), [(None, "", None), (1, "", 1), (None, "OMP_NUM_THREADS=5", 5)])
def test_a_wrapper_script_under_torchrun(tmp_path, users, wrapper, kept):
    show = "from pretrain.runtime.rank_info import users_environment as e; print(f'<{e().get(sys.argv[1])}>')"
    script = f'{wrapper} {sys.executable} -c "import sys; {show}" OMP_NUM_THREADS; exit $?'
    assert under_torchrun(tmp_path, users, "--no-python", "bash", "-c", script).count(f"<{kept}>") == 2


def test_a_busy_port(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        environment = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": str(port)}
        run([sys.executable, "-m", "pretrain.cli.rank", *job.arguments()], env=environment).refused(
            port, "--master_port"
        )
    assert not job.path.exists()


def test_slurm_gives_the_place_and_the_threads(monkeypatch):
    slurm = {"PROCID": "9", "STEP_NUM_TASKS": "16", "LOCALID": "1", "STEP_NUM_NODES": "2", "CPUS_PER_TASK": "12"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("MASTER_ADDR", "node1")
    monkeypatch.delenv("MASTER_PORT", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    assert RankInfo.from_environment() == RankInfo(9, 16, 1, "node1", is_one_machine=False)
    assert rank_environment(8)["OMP_NUM_THREADS"] == "12"
    for name, value in {"STEP_NUM_TASKS": "1", "STEP_NUM_NODES": "1", "CPUS_PER_TASK": "96"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert rank_environment(8)["OMP_NUM_THREADS"] == "12", "eight ranks share an interactive shell's one task"


@pytest.mark.slow
def test_sigterm_to_the_deepspeed_command_saves_and_ends_the_ranks(job):
    launcher = [BIN / "deepspeed", "--num_accelerators", 2, "--master_port", free_port(), "launch/pretrain.py"]
    arguments = job.arguments("train.steps=100000", "checkpoint.every_steps=0")
    with Running([([*launcher, *arguments], {})], job.folder / "log") as running:
        running.until(lambda: job.step() > 2)
        family = psutil.Process(running.processes[0].pid).children(recursive=True)
        running.processes[0].terminate()
        try:
            wait_for(lambda: all(map(is_gone, family)), 60)
        finally:
            for process in (process for process in family if not is_gone(process)):
                process.kill()
    assert (job.status()["state"], list(job.checkpoints())) == ("interrupted", [job.step()])


def test_a_node_launcher_that_was_started_by_hand_outlives_its_shell(tmp_path):
    rank = "from pretrain.runtime import ancestry as a; import time; a.stop_with_deepspeed(); time.sleep(2)"
    launcher = f"import subprocess, sys; print(subprocess.run([sys.executable, '-c', {rank!r}]).returncode)"
    command = shlex.join([sys.executable, "-c", launcher, "deepspeed.launcher.launch"])
    assert run(["sh", "-c", f"{command} &"]).out == "0\n"
