"""`bench overlap`: how long the backbone waits for the tables."""

import os
import statistics
from pathlib import Path
from typing import Any

from pretrain.analysis.counts import count_parameters
from pretrain.analysis.hardware import speeds_of
from pretrain.analysis.step_time import StepModel
from pretrain.analysis.table import Table
from pretrain.bench.timing import machine
from pretrain.bench.worker_group import time_steps
from pretrain.config.layout import layout_for
from pretrain.config.load import with_overrides
from pretrain.config.schema import RunConfig
from pretrain.errors import UserError
from pretrain.runtime import toolchain
from pretrain.runtime.rank_info import rank_environment
from pretrain.runtime.resources import host_memory_bytes, local_gpus

GPU, GPUS_PER_NODE = "H800", 8
# The weights, two moments, a gradient and the rows being read.
BYTES_PER_VALUE = 20
# By then most rows have been touched, and their memory with them.
WARMUP_STEPS = 3


def bench_overlap(config: RunConfig, ranks: int | None, steps: int, trace: Path) -> dict[str, Any]:
    if not config.model.architecture.has_tables:
        raise UserError("This model has no tables to wait for. Choose a config with model.attention memory.")
    ranks = ranks or local_gpus() or GPUS_PER_NODE
    result = _on_gpus(config, ranks, steps, trace) if local_gpus() else _simulated(config, ranks, steps)
    return {"format_version": 1, "layout": str(layout_for(config, ranks)), "config": config.model_dump()} | result


def _on_gpus(config: RunConfig, ranks: int, steps: int, trace: Path) -> dict[str, Any]:
    if ranks > local_gpus():
        raise UserError(f"--ranks is {ranks}, but this machine has {local_gpus()} GPUs.")
    layout_for(config, ranks)
    timed = time_steps(config, ranks, steps, trace)
    waited = timed["phase_seconds"]["table_update"] + timed["phase_seconds"]["rows"]
    line = {"step_seconds": timed["seconds"]["median"], "wait_seconds": waited}
    return {"machine": machine(timed["device"]), "simulated": False, "lines": {"as trained": line}}


def _simulated(config: RunConfig, ranks: int, steps: int) -> dict[str, Any]:
    layout, speeds, threads = layout_for(config, ranks), speeds_of(GPU, None), len(os.sched_getaffinity(0))
    if [tables.is_hashed for tables in config.model.architecture.table_sets] != [False]:
        raise UserError("Without a GPU, only a model with one kind of table, indexed by token, can be simulated.")
    if not config.updates_touched_rows:
        raise UserError("Without a GPU, only the touched table update can be measured. This config's update is dense.")
    if (needed := BYTES_PER_VALUE * count_parameters(config.model.architecture).tables / ranks) > host_memory_bytes():
        raise UserError(f"One rank's tables need {needed / 2**30:.0f} GiB, which is more than this machine has.")
    toolchain.require_compiler(with_overrides(config, ["train.compile=false"]))
    toolchain.use_node_local_caches()
    os.environ.update(rank_environment(1) | dict(os.environ) | {"DS_ACCELERATOR": "cpu"})

    from pretrain.bench.simulated_rank import SimulatedRank

    assert speeds is not None
    phases = StepModel(config, layout, speeds, GPUS_PER_NODE, on_gpu=True).seconds()
    device_seconds = sum(phases.values()) - phases["table wait"]
    rank, lines = SimulatedRank(config, layout, device_seconds, threads), {}
    for name, overlapped in (("as trained", True), ("without overlap", False)):
        seconds, waits = zip(*rank.steps(WARMUP_STEPS + steps, overlapped)[WARMUP_STEPS:], strict=True)
        lines[name] = {"step_seconds": statistics.median(seconds), "wait_seconds": statistics.median(waits)}
    return {"machine": machine("CPU"), "simulated": True, "sleep_seconds": device_seconds, "lines": lines}


def overlap_table(result: dict[str, Any]) -> Table:
    rows = [
        [name, f"{1000 * step:,.1f}", f"{1000 * wait:,.1f}", f"{wait / step:.1%}"]
        for name, line in result["lines"].items()
        for step, wait in [(line["step_seconds"], line["wait_seconds"])]
    ]
    notes = [f"{result['layout']}. Times are medians."]
    if result["simulated"]:
        notes += [
            f"SIMULATED: there is no GPU. Sleeps of {1000 * result['sleep_seconds']:,.0f} ms a step stand in for one "
            f"{GPU}'s work, as `plan` calculates it.",
            f"Rank 0's routing and table update are real, on {result['machine']['cores']} cores. Copies to the GPU and "
            "collectives are left out.",
        ]
    return Table(["table update", "step, ms", "waiting, ms", "share of the step"], rows, notes)
