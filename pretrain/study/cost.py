"""What a sweep costs on a cluster, by `plan`'s predicted steps."""

from collections.abc import Sequence
from typing import Any

from pretrain.plan.estimate import Cluster, make_plan, predicted_hours
from pretrain.plan.hardware import Speeds
from pretrain.study.rungs import Rung


def plan_sweep(rungs: Sequence[Rung], cluster: Cluster, speeds: Speeds) -> dict[str, Any]:
    """A grid's points are all taken to cost what its first does."""
    rows = []
    for rung in rungs:
        configs = rung.example_runs()
        fits = make_plan(configs[0], cluster, None)["fits"]  # with speeds it would search for the fastest layout
        runs = len(configs) + len(rung.own_trials[1:])
        hours = predicted_hours(configs[0], cluster, speeds)
        rows.append({"name": rung.name, "runs": runs, "hours_per_run": hours, "hours": runs * hours, "fits": fits})
    totals = {key: sum(row[key] for row in rows) for key in ("runs", "hours")}
    return {"format_version": 1, "cluster": cluster._asdict(), "rungs": rows, **totals}
