"""Runs a Python command in a process forked from one that has already imported torch, DeepSpeed and Megatron.

Importing them takes longer than most tests' training. A forked process is otherwise a real one, with its own ID,
signals, sockets and exit code. It does not see environment variables that libraries read on import.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]


class ForkedProcess:
    """The part of `subprocess.Popen` that the tests and the launcher use."""

    def __init__(self, start_method, command, **options):
        self._command = command
        self._process = multiprocessing.get_context(start_method).Process(target=_run, args=[command], kwargs=options)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # the server has reaped it, and not told us yet
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def fork_python(command, *, env, cwd, stdout, stderr):
    """`command` is the interpreter followed by `-m MODULE` or a script. The output is appended to the two paths."""
    multiprocessing.set_forkserver_preload(["tests.support.preloaded"])
    with contextlib.chdir(ROOT):  # where the server finds that module
        multiprocessing.forkserver.ensure_running()
    return ForkedProcess("forkserver", command, env=env, cwd=cwd, output=(stdout, stderr))


def _run(command, *, env, cwd=None, output=(), start_new_session=False, preexec_fn=None):
    from pretrain.runtime import launcher, signals

    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if start_new_session:
        os.setsid()
    if preexec_fn:
        preexec_fn()
    for descriptor, path in enumerate(output, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(env)
    # `pretrain train` forks its ranks in turn, so they remain its children.
    launcher.subprocess = types.SimpleNamespace(Popen=lambda *a, **options: ForkedProcess("fork", *a, **options))
    arguments = [word for word in command[1:] if word != "-P"]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
