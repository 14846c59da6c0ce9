"""Checks `plan`'s predicted step against measured ones on this CPU. The speeds come from single kernels, not steps."""

import argparse
import os
import statistics
import time
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in training

import torch

from pretrain.analysis.counts import count_parameters
from pretrain.analysis.hardware import Speeds
from pretrain.analysis.step_time import StepModel
from pretrain.bench.worker_group import started
from pretrain.config.layout import layout_for
from pretrain.config.load import load_config
from pretrain.files import write_json
from pretrain.model.kernels import AttentionMask, attend
from pretrain.parallel.device import Device
from pretrain.train.preflight import compute_dtype

WARMUP_STEPS = 2
CASES = [
    ("ma_bench_cpu", ["train.global_batch_size=8"]),
    ("ma_bench_cpu", ["train.global_batch_size=1"]),
    ("std_bench_cpu", ["train.global_batch_size=4", "train.activation_checkpointing=true"]),
    ("ma_bench_cpu", ["train.global_batch_size=1", "parallel.table_update=dense"]),
]


def mean_seconds(work, repeats):
    work()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def measured_speeds(config):
    """One rank with all of the cores. Nothing is sent or copied, so the links' speeds play no part."""
    arch, dtype, length = config.model.architecture, compute_dtype(config), config.data.seq_len
    tokens = layout_for(config, 1).micro_batch_size * length
    # As many weights as the model multiplies by, since a step does not find them in the CPU's cache either.
    outputs = count_parameters(arch).matrices // arch.hidden_size
    x, weight = (torch.randn(rows, arch.hidden_size, dtype=dtype) for rows in (tokens, outputs))
    y = x @ weight.T
    products = mean_seconds(lambda: (x @ weight.T, y @ weight, y.T @ x), 1)
    q = x.view(-1, length, arch.num_heads, arch.head_dim).requires_grad_()
    attention = mean_seconds(lambda: attend(q, q, q, AttentionMask(flash=False)).backward(q.detach()), 5)
    large = torch.ones(2, 2**26)
    bandwidth = 3 * large[0].nbytes / mean_seconds(lambda: large[0].add_(large[1]), 3) / 1e9
    bandwidths = {name: bandwidth for name in Speeds.model_fields if name.endswith("bandwidth")}
    return Speeds(
        matmul_tflops=6 * tokens * weight.numel() / products / 1e12,
        attention_tflops=7 * tokens * length * arch.hidden_size / attention / 1e12,
        **bandwidths,
    )


def speeds_and_step_seconds(config, steps):
    """Medians. The machine's speed drifts, so kernels and steps are timed in turns."""
    Device(0).prepare_for(compute_dtype(config))
    with started(config, ranks=1) as trainer:
        rounds = [(measured_speeds(config), trainer.ask("step")["seconds"]) for _ in range(WARMUP_STEPS + steps)]
    speeds, seconds = zip(*rounds[WARMUP_STEPS:], strict=True)
    medians = {name: statistics.median(getattr(each, name) for each in speeds) for name in Speeds.model_fields}
    return Speeds(**medians), statistics.median(seconds)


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
        write_json(arguments.out, speeds.model_dump())


if __name__ == "__main__":
    main()
