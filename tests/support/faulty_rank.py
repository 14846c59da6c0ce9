"""A real rank with one fault put in. FAULT says which, and it strikes rank 1 in the steps of FAULT_STEPS."""

import errno
import itertools
import json
import os
import signal

from pretrain.cli.rank import main
from pretrain.runtime import toolchain

toolchain.use_node_local_caches()

from pretrain.train.trainer import Trainer  # noqa: E402

accumulate, steps = Trainer._accumulate, itertools.count(1)


def faulty(self, batch, embedded, memory):
    loss = accumulate(self, batch, embedded, memory)
    if next(steps) in json.loads(os.environ["FAULT_STEPS"]) and os.environ["RANK"] == "1":
        if hasattr(errno, os.environ["FAULT"]):
            number = getattr(errno, os.environ["FAULT"])
            raise OSError(number, os.strerror(number), "a/file")
        if os.environ["FAULT"] == "nan and stop":
            signal.raise_signal(signal.SIGTERM)
        if os.environ["FAULT"] == "raise":
            raise RuntimeError("the planted fault")
        memory[0].gradient[0, 0, 0] = float("nan")
    return loss


Trainer._accumulate = faulty
main()
