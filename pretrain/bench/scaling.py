"""`bench scaling`: the same short run as Slurm jobs on several numbers of nodes."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.cluster import jobs
from pretrain.cluster.queue import Queue
from pretrain.cluster.site import Site
from pretrain.config.load import with_overrides
from pretrain.config.schema import RunConfig
from pretrain.report.table import Table
from pretrain.runs.records import METRICS, read_records
from pretrain.runs.resume import ResumeOptions
from pretrain.study.stages import Training

# These runs save no checkpoints, and an earlier benchmark's metrics are set aside.
FROM_THE_START = ResumeOptions(from_step=0)


def scaling_runs(config: RunConfig, site: Site, out: Path, nodes: Sequence[int], steps: int) -> dict[int, RunConfig]:
    short = [f"train.steps={steps}", "validation.every_steps=0", "checkpoint.keep=0", "wandb.mode=disabled"]
    return {
        count: site.placed(with_overrides(config, [*short, f"run_dir={out / f'nodes-{count}'}"])) for count in nodes
    }


def outstanding_jobs(runs: dict[int, RunConfig], site: Site) -> list[jobs.Job]:
    training, queue = Training(), Queue()
    waiting = {count: run for count, run in runs.items() if not (training.is_done(run) or queue.jobs_of(run.run_path))}
    return [jobs.training(run, site, count, FROM_THE_START) for count, run in waiting.items()]


def collect(runs: dict[int, RunConfig]) -> dict[str, Any]:
    """Medians over the later half of each finished run."""
    points, training = list[dict[str, Any]](), Training()
    for count, run in sorted(runs.items()):
        if training.is_done(run):
            steps = read_records(run.run_path / METRICS).sound
            steps = steps[len(steps) // 2 :]
            point = {
                key: steps[0][key] and statistics.median(s[key] for s in steps) for key in ("tokens_per_second", "mfu")
            }
            seconds = {name: statistics.median(step["seconds"][name] for step in steps) for name in steps[0]["seconds"]}
            points.append({"nodes": count, **point, "seconds": seconds, "last_loss": steps[-1]["loss"]})
    for point in points:
        point["efficiency"] = (
            point["tokens_per_second"] / point["nodes"] / (points[0]["tokens_per_second"] / points[0]["nodes"])
        )
    return {"format_version": 1, "points": points}


def scaling_table(result: dict[str, Any]) -> Table:
    phases = ("rows", "backbone", "table_update")
    rows = [
        [
            str(point["nodes"]),
            f"{point['tokens_per_second']:,.0f}",
            f"{point['efficiency']:.0%}",
            f"{point['mfu']:.1%}" if point["mfu"] else "–",
            *(f"{point['seconds'][name]:.3f}" for name in phases),
            f"{point['last_loss']:.4f}",
        ]
        for point in result["points"]
    ]
    return Table(["nodes", "tokens/s", "efficiency", "MFU", *(f"{name} s" for name in phases), "last loss"], rows)
