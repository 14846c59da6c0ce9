"""A real rank with one fault put in. FAULT says which, and it strikes rank 1 in the steps of FAULT_STEPS."""

import errno
import itertools
import json
import os
import signal
import time

from pretrain.cli.rank import main
from pretrain.runtime import toolchain, waiting, watchdog

toolchain.use_node_local_caches()

from pretrain.tables.row_exchange import RowExchange  # noqa: E402

send_back, steps = RowExchange.send_back, itertools.count(1)


def faulty(self, transfer, gradient):
    if (
        transfer.tables.start == 0
        and next(steps) in json.loads(os.environ["FAULT_STEPS"])
        and os.environ["RANK"] == "1"
    ):
        if hasattr(errno, os.environ["FAULT"]):
            number = getattr(errno, os.environ["FAULT"])
            raise OSError(number, os.strerror(number), "a/file")
        if os.environ["FAULT"] == "nan and stop":
            signal.raise_signal(signal.SIGTERM)
        if os.environ["FAULT"] == "raise":
            raise RuntimeError("the planted fault")
        if os.environ["FAULT"].startswith("hang"):
            time.sleep(1000)
        if os.environ["FAULT"] == "spin with the GIL":
            watchdog.FROZEN_CPU_SECONDS = 2
            time.sleep(4 * watchdog.TICK_SECONDS)
            sum(range(10**15))
        gradient[0, 0, 0, 0] = float("nan")
    send_back(self, transfer, gradient)


RowExchange.send_back = faulty
if os.environ["FAULT"] == "hang, and the others look busy":  # as hosts do that wait for a GPU
    waiting._is_wait = lambda *_: False
main()
