"""The launchers that started this rank."""

import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.5
DEEPSPEED_NODE_LAUNCHER = "deepspeed.launcher.launch"
LAUNCHERS = (
    "deepspeed",
    "ds",
    "deepspeed.launcher.runner",
    DEEPSPEED_NODE_LAUNCHER,
    "torchrun",
    "torch.distributed.run",
)


def seconds_since_launch() -> float:
    """Since the user's command began, which may be long before this process did."""
    first = psutil.Process()
    with suppress(psutil.Error):
        while (parent := first.parent()) and _is_launcher(parent):
            first = parent
    # psutil counts from a time of boot that is cut to whole seconds.
    return time.clock_gettime(time.CLOCK_BOOTTIME) - float(first.create_time() - psutil.boot_time())


def stop_with_deepspeed() -> None:
    """SIGTERM ends the `deepspeed` command but not the processes below it, so a rank then signals itself."""
    with suppress(psutil.Error):
        launcher = psutil.Process().parent()
        # The node's launcher may also be started by hand, or by a container's init.
        command = launcher.parent() if launcher and DEEPSPEED_NODE_LAUNCHER in launcher.cmdline() else None
        if command and _is_launcher(command):
            threading.Thread(target=_signal_once_orphaned, args=[launcher, command], daemon=True).start()


def _signal_once_orphaned(launcher: psutil.Process, command: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        while launcher.ppid() == command.pid:
            time.sleep(POLL_SECONDS)
    psutil.Process().send_signal(signal.SIGTERM)


def _is_launcher(process: psutil.Process) -> bool:
    words = [Path(word).name for word in process.cmdline()[:5]]
    is_python = bool(words) and words[0].startswith("python")
    return is_python and (any(word in LAUNCHERS for word in words) or {"pretrain", "train"} <= set(words))
