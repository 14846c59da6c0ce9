"""`bench scaling`: the same short run as Slurm jobs on several numbers of nodes."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.analysis.table import Table
from pretrain.cluster import jobs
from pretrain.cluster.site import Site
from pretrain.config.load import with_overrides
from pretrain.config.schema import RunConfig
from pretrain.study.stages import is_trained


def scaling_runs(config: RunConfig, site: Site, out: Path, nodes: Sequence[int], steps: int) -> dict[int, RunConfig]:
    short = [f"train.steps={steps}", "validation.every_steps=0", "checkpoint.keep=0", "wandb.mode=disabled"]
    return {
        count: site.placed(with_overrides(config, [*short, f"run_dir={out / f'nodes-{count}'}"])) for count in nodes
    }


def outstanding_jobs(runs: dict[int, RunConfig], site: Site) -> list[jobs.Job]:
    waiting = {count: run for count, run in runs.items() if not is_trained(run) and not jobs.queued(run.run_path)}
    return [jobs.training(run, site, count) for count, run in waiting.items()]


def collect(runs: dict[int, RunConfig]) -> dict[str, Any]:
    """Medians over the later half of each finished run."""
    points: list[dict[str, Any]] = []
    for count, run in sorted(runs.items()):
        if is_trained(run):
            steps = [json.loads(line) for line in (run.run_path / "metrics.jsonl").read_text().splitlines()]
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
