"""The table kernel's speed on one core, beside that of copying random rows of the same width.

With --against DIR it also times the touched_adamw.py and .cpp in that directory, such as another commit's.
"""

import argparse
import importlib.util
import os
import statistics
import time
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in training

import numpy as np
import torch

from pretrain.checkpoint.idle_rows import AdamConstants, UpdateHistory
from pretrain.checkpoint.slices import KINDS
from pretrain.plan.step_time import ADAM_BYTES, ROWWISE_BYTES
from pretrain.runtime import toolchain
from pretrain.tables import touched_adamw

VALUES, TOUCHED_VALUES = 2**27, 2**22


def updating(module, width, is_rowwise):
    widths = {"weights": width, "exp_avg_sq": 1} if is_rowwise else dict.fromkeys(KINDS, width)
    state = {kind: [torch.empty(VALUES // width, own).uniform_(1e-6, 1e-5)] for kind, own in widths.items()}
    constants = AdamConstants(0.0 if is_rowwise else 0.9, 0.95, 1e-15)
    optimizer = module.TouchedAdamW(state, UpdateHistory.starting_at(0, constants), threads=1)
    gradient = torch.randn(TOUCHED_VALUES // width, width) * 1e-5

    def step(rows):
        optimizer.step([(rows, gradient)], 3e-4, 0.1, 0.5)
        optimizer.flush()

    return step, ROWWISE_BYTES if is_rowwise else ADAM_BYTES


def gathering(width):
    table, out = torch.ones(VALUES // width, width), torch.empty(TOUCHED_VALUES // width, width)
    return lambda rows: torch.index_select(table, 0, torch.from_numpy(rows), out=out), 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    torch.set_num_threads(1)
    toolchain.use_node_local_caches()
    for width in (64, 2048):
        lines = {"AdamW": updating(touched_adamw, width, False), "row-wise": updating(touched_adamw, width, True)}
        lines["copying random rows"] = gathering(width)
        if arguments.against:
            spec = importlib.util.spec_from_file_location("other", arguments.against / "touched_adamw.py")
            spec.loader.exec_module(other := importlib.util.module_from_spec(spec))
            lines["the other AdamW"] = updating(other, width, False)
        seconds = {name: [] for name in lines}
        for _ in range(arguments.steps):
            for name, (step, _) in lines.items():
                rows = np.sort(rng.choice(VALUES // width, TOUCHED_VALUES // width, replace=False))
                start = time.perf_counter()
                step(rows)
                seconds[name].append(time.perf_counter() - start)
        for name, (_, moved) in lines.items():
            median = statistics.median(seconds[name][3:])
            speed, each = TOUCHED_VALUES * moved / median / 1e9, 1e9 * median * width / TOUCHED_VALUES
            print(f"width {width:<6}{name:<22}{speed:6.1f} GB/s {each:9,.0f} ns a row")


if __name__ == "__main__":
    main()
