"""What launch/train.sbatch runs before and after the ranks, and on each node to check it."""

import os
import sys
from pathlib import Path

from pretrain.cluster.node_check import check_this_node
from pretrain.cluster.requeue import Launch
from pretrain.common.errors import UserError
from pretrain.common.progress import show_messages


def main(moment: str, job: str, max_idle_starts: str = "") -> int:
    if moment == "check":
        return check_this_node(Path(job))
    launch = Launch(Path(job), int(max_idle_starts))
    try:
        return launch.before() if moment == "before" else launch.after()
    finally:
        launch.events.finish()


if __name__ == "__main__":
    show_messages()
    try:
        # On a full disk, Python's last flush of the log would replace the exit code.
        os._exit(main(*sys.argv[1:]))
    except UserError as error:
        sys.exit(f"Error: {error}")
