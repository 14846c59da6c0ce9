"""Checks `plan`'s predicted step against measured ones on this CPU. The speeds come from single kernels, not steps."""

import argparse
import statistics
from pathlib import Path

from pretrain.bench.worker_group import started
from pretrain.common.files import json_bytes
from pretrain.common.ownership import Outputs
from pretrain.config.layout import layout_for
from pretrain.config.load import load_config
from pretrain.plan.hardware import CPU_LINKS, Speeds
from pretrain.plan.step_time import StepModel

WARMUP_STEPS = 2
CASES = [
    ("ma_bench_cpu", ["train.global_batch_size=8"]),
    ("ma_bench_cpu", ["train.global_batch_size=1"]),
    ("std_bench_cpu", ["train.global_batch_size=4", "train.activation_checkpointing=true"]),
    ("ma_bench_cpu", ["train.global_batch_size=1", "parallel.table_update=dense"]),
]


def speeds_and_step_seconds(config, steps):
    """Medians. The machine's speed drifts, so kernels and steps are timed in turns."""
    with started(config, ranks=1) as trainer:
        rounds = [
            (trainer.ask("speeds")["speeds"], trainer.ask("step")["seconds"]) for _ in range(WARMUP_STEPS + steps)
        ]
    speeds, seconds = zip(*rounds[WARMUP_STEPS:], strict=True)
    medians = {name: statistics.median(each[name] for each in speeds) for name in speeds[0]}
    return Speeds(**CPU_LINKS | medians), statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--out", type=Path, help="Write the measured speeds here, for `plan --hardware`.")
    arguments = parser.parse_args()
    for name, overrides in CASES:
        config = load_config(name, overrides)
        speeds, measured = speeds_and_step_seconds(config, arguments.steps)
        predicted = sum(StepModel(config, layout_for(config, 1), speeds, 1, on_gpu=False).seconds().values())
        print(f"{name} {' '.join(overrides)}: predicted {predicted:.3f} s, measured {measured:.3f} s", end="")
        print(f" ({predicted / measured - 1:+.0%})", flush=True)
    if arguments.out:
        Outputs(arguments.out.parent, arguments.out.stem).publish({arguments.out.name: json_bytes(speeds.model_dump())})


if __name__ == "__main__":
    main()
