"""Real `pretrain` processes. `forked=True` saves them their imports: see forking.py."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from pretrain.checkpoint import store
from pretrain.checkpoint.tensors import TensorReader
from pretrain.runs.events import read_events
from tests.support.forking import ROOT, fork_python
from tests.support.small import small_settings

BIN = Path(sys.executable).parent
PRETRAIN = [sys.executable, "-m", "pretrain"]
FAULTY = ("-m", "tests.support.faulty_rank")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases):
        """A user's mistake: exit 2, one message and no traceback."""
        assert (self.code, self.err.count("Error:")) == (2, 1), self.err
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert str(phrase) in self.err, self.err
        return self


def run(command, timeout=600, env=None, **options):
    words, environment = [str(word) for word in command], os.environ | (env or {})
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, env=environment, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def start(command, *, env, cwd, stdout, stderr, forked):
    words, environment = [str(word) for word in command], os.environ | env
    # A process that has looked for GPUs cannot hand them to a forked child.
    if forked and not os.environ.get("PRETRAIN_TEST_GPU"):
        return fork_python(words, env=environment, cwd=cwd, stdout=stdout, stderr=stderr)
    with stdout.open("a") as out, stderr.open("a") as err:
        return subprocess.Popen(words, env=environment, cwd=cwd, stdout=out, stderr=err)


def run_forked(command, timeout=600, env=None, cwd=None):
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = start(command, env=env or {}, cwd=cwd or Path.cwd(), stdout=out, stderr=err, forked=True)
        try:
            return Outcome(process.wait(timeout), out.read_text(), err.read_text())
        finally:
            process.kill()


def wait_for(condition, seconds=240, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(pause)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Running:
    """Processes in the background, with one log. Whatever is left of them is killed on the way out."""

    def __init__(self, commands, log, forked=False):
        self._log = log
        log.write_text("")
        self.processes = [
            start(words, env=env, cwd=ROOT, stdout=log, stderr=log, forked=forked) for words, env in commands
        ]

    def children(self):
        """The launcher's ranks, in the order in which it started them."""
        children = psutil.Process(self.processes[0].pid).children()
        return sorted(children, key=lambda child: (child.create_time(), child.pid))

    def until(self, condition):
        def met():
            alive = any(process.poll() is None for process in self.processes)
            found = condition()
            assert found or alive, self._log.read_text()
            return found

        wait_for(met, pause=0.002)

    def finish(self, timeout=300):
        codes = [process.wait(timeout) for process in self.processes]
        return Outcome(max(codes, key=abs), "", self._log.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()


class Job:
    def __init__(self, folder, data, *overrides):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.path, self.config = folder, folder / "run", folder / "small.json"
        self.config.write_text(json.dumps(small_settings(f"run_dir={self.path}", f"data.path={data}", *overrides)))

    def arguments(self, *overrides):
        return ["--config", self.config, *(word for o in overrides for word in ([o] if o[0] == "-" else ["--set", o]))]

    def run(self, *overrides, ranks=1, forked=True, **options):
        command = [*PRETRAIN, "train", *self.arguments(*overrides), "--ranks", ranks]
        return (run_forked if forked else run)(command, **options)

    def start(self, *overrides, ranks=2):
        command = [*PRETRAIN, "train", *self.arguments(*overrides), "--ranks", ranks]
        return Running([(command, {})], self.folder / "log", forked=True)

    def start_ranks(self, *overrides, ranks=2, program=("launch/pretrain.py",), env=None, nodes=None):
        """With no launcher to clean up after them."""
        shared = {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port())} | (env or {})
        command = [sys.executable, *program, *self.arguments(*overrides)]
        commands = [(command, shared | {"RANK": str(rank)}) for rank in range(ranks)]
        for (_, environment), node in zip(commands, nodes or (), strict=False):
            environment["SLURMD_NODENAME"] = node
        return Running(commands, self.folder / "log", forked=True)

    def step(self):
        path = self.path / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def metrics(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    def status(self):
        return json.loads((self.path / "status.json").read_text())

    def events(self, *kinds):
        return [event for event in read_events(self.path) if event["kind"] in kinds or not kinds]

    def checkpoints(self):
        return store.checkpoints_in(self.path)

    def state(self, step=None):
        reader = TensorReader(self.checkpoints()[step or max(self.checkpoints())])
        return {key: reader.whole(key) for key in reader.shapes()}

    def assert_same_as(self, other):
        """Bit for bit, with each step logged once."""
        keys = ("step", "tokens", "loss", "grad_norm", "lr", "val_loss")
        ours, theirs = ([[record.get(key) for key in keys] for record in job.metrics()] for job in (self, other))
        assert ours == theirs
        torch.testing.assert_close(self.state(), other.state(), rtol=0, atol=0)


def fingerprint_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


# With the presets' epsilon, these runs update only the rows that they touch.
LONG = ["train.steps=60", "checkpoint.every_steps=5", "validation.every_steps=20", "optimizer.eps=1e-15"]


def imported_by(code):
    return set(
        run([sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"]).ok().out.splitlines()[-1].split()
    )
