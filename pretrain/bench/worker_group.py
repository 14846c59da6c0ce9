"""Starts a trainer's ranks, and passes them requests."""

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.config.schema import RunConfig
from pretrain.runtime import toolchain
from pretrain.runtime.launcher import die_with_parent, package_environment
from pretrain.runtime.rank_info import rank_environment

# How CUDA's allocator, the CPU's, and Python itself say it.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "MemoryError")


class WorkerFailed(UserError):
    def __init__(self, line: str, log: str, killed: bool) -> None:
        """SIGKILL is how Linux and Slurm end a process when the host's memory runs out."""
        self.out_of_memory = killed or any(words in log for words in OUT_OF_MEMORY)
        tail = "\n".join(log.splitlines()[-20:])
        super().__init__(
            f"The trainer {line} {'ran out of memory' if self.out_of_memory else 'failed'}.\n{tail}".strip()
        )


class WorkerGroup:
    """One line's ranks, in processes of their own so that each line has its own peak memory."""

    def __init__(self, line: str, ranks: int, folder: Path) -> None:
        self._line, self._log = line, folder / f"{line}.log"
        command = [sys.executable, "-P", "-m", "pretrain.bench.worker", line, str(folder)]
        shared = rank_environment(ranks) | dict(os.environ) | package_environment() | {"WORLD_SIZE": str(ranks)}
        self._processes, self._answers = [], []
        for rank in range(ranks):
            # A pipe of its own for answers, since DeepSpeed logs to standard output.
            ours, theirs = os.pipe()
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with self._log.open("a") as output:
                streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "bufsize": 0}
                streams |= {"pass_fds": [theirs], "preexec_fn": die_with_parent()}
                self._processes.append(subprocess.Popen([*command, str(theirs)], env=environment, **streams))
            os.close(theirs)
            self._answers.append(os.fdopen(ours, "rb", buffering=0))

    def ask(self, method: str, *arguments: int | str) -> dict[str, Any]:
        answers: dict[int, Any] = {}
        with selectors.DefaultSelector() as selector:
            for rank, process in enumerate(self._processes):
                assert process.stdin
                with suppress(BrokenPipeError):  # its closed answers report it
                    process.stdin.write(f"{json.dumps([method, *arguments])}\n".encode())
                selector.register(self._answers[rank], selectors.EVENT_READ, rank)
            while len(answers) < len(self._processes):
                for key, _ in selector.select():
                    if not (answer := self._answers[key.data].readline()):
                        raise self._failure(self._processes[key.data])
                    answers[key.data] = json.loads(answer)
        return dict(answers[0])

    def _failure(self, silent: subprocess.Popen[bytes]) -> WorkerFailed:
        with suppress(subprocess.TimeoutExpired):
            silent.wait(10)
        killed = any(process.poll() == -signal.SIGKILL for process in self._processes)
        return WorkerFailed(self._line, self._log.read_text(errors="replace"), killed)

    def close(self) -> None:
        for process, answers in zip(self._processes, self._answers, strict=True):
            process.kill()
            process.wait()
            answers.close()


@contextmanager
def started(config: RunConfig, ranks: int, line: str = "as_configured") -> Iterator[WorkerGroup]:
    """Our trainer for `config`, or another line, in new processes."""
    toolchain.require_compiler(config)
    toolchain.use_node_local_caches()
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch, "config.json"), config.model_dump())
        with closing(WorkerGroup(line, ranks, Path(scratch))) as group:
            yield group


def time_steps(config: RunConfig, ranks: int, steps: int, trace: Path | None = None) -> dict[str, Any]:
    """Trains on random tokens, with the steps back to back as in a real run."""
    with started(config, ranks) as group:
        timed = group.ask("run", steps)
        if trace:
            group.ask("trace", str(trace.absolute()))
    return timed
