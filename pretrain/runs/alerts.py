"""Runs the user's command for each event, behind the training and without a shell."""

import json
import logging
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)

# Not a config key, since configs are shared and uploaded: it may hold a secret, and opening a run must run nothing.
COMMAND_VARIABLE = "PRETRAIN_ALERT_COMMAND"
COMMAND_SECONDS = 60
MAX_VARIABLE_CHARACTERS = 4000


def start_alert(event: Mapping[str, Any]) -> threading.Thread | None:
    if not (command := os.environ.get(COMMAND_VARIABLE)):
        return None
    thread = threading.Thread(target=_run, args=(command, event), daemon=True)
    thread.start()
    return thread


def _run(command: str, event: Mapping[str, Any]) -> None:
    variables = {
        f"PRETRAIN_EVENT_{key.upper()}": str(event[key]).replace("\0", "")[:MAX_VARIABLE_CHARACTERS]
        for key in ("kind", "run", "text")
    }
    try:
        words = shlex.split(command) or [""]
        with subprocess.Popen(
            [os.path.expanduser(words[0]), *words[1:]],  # noqa: PTH111
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=os.environ | variables,
            start_new_session=True,
        ) as process:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(json.dumps(event).encode() + b"\n", COMMAND_SECONDS)
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                log.warning("The alert command was ended after %d seconds.", COMMAND_SECONDS)
            elif process.returncode:
                log.warning("The alert command failed with exit code %d.", process.returncode)
    except (OSError, ValueError) as error:
        log.warning("The alert command could not be run: %s", error)
