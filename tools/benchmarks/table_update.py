"""Times the touched update against DeepSpeed's CPUAdam, and against itself with ten times the vocabulary."""

import argparse
import os
import statistics
import time

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in training

import numpy as np
import torch

from pretrain.checkpoint.idle_rows import AdamConstants, UpdateHistory
from pretrain.checkpoint.slices import KINDS
from pretrain.config.load import load_config
from pretrain.runtime import toolchain
from pretrain.tables.touched_adamw import TouchedAdamW


def touched_step(config, vocabulary, rows_touched):
    """Every step touches other rows, at random, so nearly all of them have to be caught up."""
    arch, settings, rng = config.model.architecture, config.optimizer, np.random.default_rng(0)
    tables = len(arch.table_layers)
    state = {
        kind: torch.empty(tables, vocabulary, arch.table_sets[0].width).uniform_(1e-6, 1e-5).unbind() for kind in KINDS
    }
    history = UpdateHistory.starting_at(0, AdamConstants(settings.beta1, settings.beta2, settings.eps))
    optimizer = TouchedAdamW(state, history, torch.get_num_threads())
    gradient = torch.randn(tables * rows_touched, arch.table_sets[0].width) * 1e-5

    def step():
        chosen = np.sort(rng.choice(vocabulary, rows_touched, replace=False))
        rows = (np.arange(tables)[:, None] * vocabulary + chosen).ravel()
        start = time.perf_counter()
        optimizer.step([(rows, gradient)], settings.lr, settings.weight_decay, 0.5)
        optimizer.flush()
        return time.perf_counter() - start

    return step


def dense_step(config):
    """CPUAdam's own pass, without the clipping and copies that ZeRO-3 adds to it."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    arch, settings = config.model.architecture, config.optimizer
    weights = torch.nn.Parameter(torch.randn(len(arch.table_layers) * arch.vocab_size * arch.table_sets[0].width))
    weights.grad = torch.randn_like(weights) * 1e-5
    betas = settings.beta1, settings.beta2
    optimizer = DeepSpeedCPUAdam(
        [weights], settings.lr, betas=betas, eps=settings.eps, weight_decay=settings.weight_decay
    )

    def step():
        start = time.perf_counter()
        optimizer.step()
        return time.perf_counter() - start

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="ma_bench_cpu")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    config = load_config(arguments.config)
    toolchain.require_host_adam()
    toolchain.use_node_local_caches()
    toolchain.build_host_adam()
    vocabulary = config.model.vocab_size
    lines = {
        "CPUAdam, all rows": dense_step(config),
        "touched, a tenth of the rows": touched_step(config, vocabulary, vocabulary // 10),
        "touched, as many rows of ten times the vocabulary": touched_step(config, 10 * vocabulary, vocabulary // 10),
    }
    rounds = [[step() for step in lines.values()] for _ in range(3 + arguments.steps)][3:]
    previous = None
    for name, seconds in zip(lines, map(statistics.median, zip(*rounds, strict=True)), strict=True):
        print(
            f"{name:<52}{1000 * seconds:8.2f} ms" + (f"  {seconds / previous:.2f}× the line above" if previous else "")
        )
        previous = seconds


if __name__ == "__main__":
    main()
