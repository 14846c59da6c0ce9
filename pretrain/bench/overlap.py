"""`bench overlap`: how long the backbone waits for the tables."""

from pathlib import Path
from typing import Any

from pretrain.bench.timing import machine
from pretrain.bench.worker_group import time_steps
from pretrain.common.errors import UserError
from pretrain.config.layout import layout_for
from pretrain.config.schema import RunConfig
from pretrain.report.table import Table
from pretrain.runtime.resources import local_gpus


def bench_overlap(config: RunConfig, ranks: int | None, steps: int, trace: Path) -> dict[str, Any]:
    if not config.model.architecture.has_tables:
        raise UserError("This model has no tables to wait for. Choose a config with model.attention memory.")
    ranks = ranks or local_gpus() or config.parallel.fewest_ranks
    if 0 < local_gpus() < ranks:
        raise UserError(f"--ranks is {ranks}, but this machine has {local_gpus()} GPUs.")
    layout = layout_for(config, ranks)
    timed = time_steps(config, ranks, steps, trace)
    waited = timed["phase_seconds"]["table_update"] + timed["phase_seconds"]["rows"]
    return {
        "format_version": 1,
        "layout": str(layout),
        "config": config.model_dump(),
        "machine": machine(timed["device"]),
        "lines": {"as trained": {"step_seconds": timed["seconds"]["median"], "wait_seconds": waited}},
    }


def overlap_table(result: dict[str, Any]) -> Table:
    line = result["lines"]["as trained"]
    step, wait = line["step_seconds"], line["wait_seconds"]
    row = [result["machine"]["device"], f"{1000 * step:,.1f}", f"{1000 * wait:,.1f}", f"{wait / step:.1%}"]
    header = ["device", "step, ms", "waiting, ms", "share of the step"]
    return Table(header, [row], [f"{result['layout']}. Times are medians."])
