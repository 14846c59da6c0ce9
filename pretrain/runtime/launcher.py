"""Starts a job's ranks on this machine and waits for all of them to exit."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pretrain
from pretrain.runtime.signals import STOP_SIGNALS

# After one rank has exited the others follow at once, unless they are stopped.
STRAGGLER_SECONDS = 10
PR_SET_PDEATHSIG = 1


def package_environment() -> dict[str, str]:
    """Makes a child process import the same copy of the package as this process."""
    parent = Path(pretrain.__file__).parents[1]
    if parent.name == "site-packages":
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(parent), os.environ.get("PYTHONPATH")]))}


def die_with_parent(how: signal.Signals = signal.SIGKILL) -> Callable[[], object]:
    """A `preexec_fn` that keeps a process from outliving a parent that was killed."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, how)


def launch(arguments: Sequence[str], ranks: int) -> int:
    """Returns the job's exit code. Stop signals are passed on to the ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)} | package_environment()
    processes: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        for process in processes:
            process.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        for rank in range(ranks):
            environment = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            # -P: a pretrain.py in the working directory must not shadow the package.
            command = [sys.executable, "-P", "-m", "pretrain.cli.rank", *arguments]
            processes.append(
                subprocess.Popen(
                    command,
                    env=environment,
                    # Ctrl-C reaches the ranks through this process alone, and not their compilers or W&B.
                    start_new_session=True,
                    preexec_fn=die_with_parent(),
                )
            )
        return _wait(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait(processes: Sequence[subprocess.Popen[bytes]]) -> int:
    while all(process.poll() is None for process in processes):
        time.sleep(0.05)
    deadline = time.monotonic() + STRAGGLER_SECONDS
    while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
        time.sleep(0.05)
    codes = [process.poll() for process in processes]
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            print(f"Error: rank {rank} was killed by {signal.Signals(-code).name}.", file=sys.stderr)
    return 0 if set(codes) == {0} else 2 if 2 in codes else 1
