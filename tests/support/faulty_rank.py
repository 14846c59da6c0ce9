"""A real rank with one fault put in. FAULT is `raise` or `nan`, and strikes rank 1 in the steps of FAULT_STEPS."""

import itertools
import json
import os

from pretrain.cli.rank import main
from pretrain.train import toolchain

toolchain.use_node_local_caches()

from pretrain.train.trainer import Trainer  # noqa: E402

accumulate, steps = Trainer._accumulate, itertools.count(1)


def faulty(self, batch, embedded, memory):
    loss = accumulate(self, batch, embedded, memory)
    if next(steps) in json.loads(os.environ["FAULT_STEPS"]) and os.environ["RANK"] == "1":
        if os.environ["FAULT"] == "raise":
            raise RuntimeError("the planted fault")
        memory[0].gradient[0, 0, 0] = float("nan")
    return loss


Trainer._accumulate = faulty
main()
