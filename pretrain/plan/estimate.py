"""The size of a run on a cluster, all of it calculated."""

import math
from typing import Any, NamedTuple

from pretrain.checkpoint.store import TrainState
from pretrain.common.files import user_path
from pretrain.config.fp8 import require_fp8_device
from pretrain.config.layout import layout_for
from pretrain.config.load import with_changes
from pretrain.config.schema import RunConfig
from pretrain.data.corpus import MissingData, open_corpus
from pretrain.model.spec.counts import active_parameters, count_parameters
from pretrain.plan import layouts, memory
from pretrain.plan.advice import memory_advice
from pretrain.plan.flops import flops_per_token, muon_parameters
from pretrain.plan.hardware import GPUS, Speeds
from pretrain.plan.host_work import launches
from pretrain.plan.step_time import StepModel
from pretrain.plan.table_reads import step_rows
from pretrain.plan.traffic import traffic_bytes
from pretrain.runs.schedule import Schedule


class Cluster(NamedTuple):
    gpus: int
    # A name in GPUS, or "cpu".
    kind: str
    gpus_per_node: int
    host_gib: float


def make_plan(config: RunConfig, cluster: Cluster, speeds: Speeds | None) -> dict[str, Any]:
    """With phases, it is the first one's apart from the totals, and `phases` has the plan of each."""
    if not config.data.phases:
        return _plan_of_phase(config, cluster, speeds)
    layout_for(config, cluster.gpus, cluster.gpus_per_node)
    phases: list[dict[str, Any]] = []
    for number, own in _as_runs(config).items():
        about = {"phase": number, "seq_len": own.data.seq_len, "global_batch_size": own.train.global_batch_size}
        phases.append(about | _plan_of_phase(own, cluster, speeds))
    hours, passes = speeds and sum(phase["hours"] for phase in phases), dict[str, float | None]()
    for path, count in (entry for phase in phases for entry in phase["passes"].items()):
        passes[path] = count and count + (passes.get(path) or 0)
    advice = [f"In phase {phase['phase']} (data.phases): {phase['advice']}" for phase in phases if phase["advice"]]
    totals = {"steps": config.total_steps, "tokens": config.total_tokens, "hours": hours, "passes": passes}
    speed = config.total_tokens / hours / 3600 if hours else None
    verdict = {"fits": not advice, "advice": "\n".join(advice) or None}
    return phases[0] | totals | verdict | {"tokens_per_second": speed, "phases": phases}


def _plan_of_phase(config: RunConfig, cluster: Cluster, speeds: Speeds | None) -> dict[str, Any]:
    layout, count = layout_for(config, cluster.gpus, cluster.gpus_per_node), count_parameters(config.model.architecture)
    gpu, tokens = GPUS.get(cluster.kind), config.total_tokens
    require_fp8_device(config, gpu.generation if gpu else None)
    device_bytes = int(gpu.memory_gib * memory.GIB) if gpu else None
    machine = memory.Machine(device_bytes, int(cluster.host_gib * memory.GIB), cluster.gpus_per_node)
    need, advice = (
        memory.estimate_memory(config, layout, gpu is not None),
        memory_advice(config, layout, machine),
    )
    active = active_parameters(config.model.architecture)
    prediction = predict(config, cluster, speeds) if speeds else None
    return {
        "format_version": 1,
        "cluster": cluster._asdict() | {"nodes": math.ceil(cluster.gpus / cluster.gpus_per_node)},
        "layout": vars(layout),
        "parameters": {"total": count.total, "dense": count.dense, "tables": count.tables, "active": active},
        "steps": config.total_steps,
        "tokens": tokens,
        "passes": _passes(config, tokens),
        "flops_per_token": flops_per_token(config),
        "memory": {
            "device_bytes_per_rank": sum(need.device.values()),
            "host_bytes_per_rank": sum(need.host.values()),
            "device_bytes_per_node": sum(need.device.values()) * cluster.gpus_per_node,
            "host_bytes_per_node": sum(need.host.values()) * cluster.gpus_per_node,
            "device": need.device,
            "host": need.host,
        },
        "distinct_ids_per_rank": step_rows(config, layout),
        "traffic_bytes_per_rank": traffic_bytes(config, layout, gpu is not None),
        "checkpoint_bytes": round(12 * count.dense + memory.table_state_bytes(config)) - 4 * muon_parameters(config),
        "tokens_per_second": prediction and prediction["tokens_per_second"],
        "hours": prediction and prediction["hours"],
        "speeds": speeds and speeds.model_dump(),
        "prediction": prediction,
        "fastest": speeds and _fastest(config, cluster, speeds, machine),
        "fits": advice is None,
        "advice": advice,
    }


def predicted_hours(config: RunConfig, cluster: Cluster, speeds: Speeds) -> float:
    return sum(predict(phase, cluster, speeds)["hours"] for phase in _as_runs(config).values())


def _as_runs(config: RunConfig) -> dict[int, RunConfig]:
    """Each phase that gets a step, as a run of its own length."""
    ends = Schedule(config, TrainState()).phase_ends()
    return {
        number: with_changes(config.by_phase[number], {"train.steps": end - start})
        for (number, end), start in zip(ends.items(), (0, *ends.values()), strict=False)
    }


def predict(config: RunConfig, cluster: Cluster, speeds: Speeds) -> dict[str, Any]:
    gpu, layout = GPUS.get(cluster.kind), layout_for(config, cluster.gpus, cluster.gpus_per_node)
    model = StepModel(config, layout, speeds, cluster.gpus_per_node, gpu is not None)
    phases, host = model.seconds(), model.host_seconds()
    seconds = sum(phases.values())
    flops_per_rank = flops_per_token(config) * config.tokens_per_step / cluster.gpus
    return {
        "seconds": seconds,
        "phase_seconds": phases,
        "host_seconds": host["Python"],
        "loader_seconds": host["loader"],
        "launches": launches(config, layout),
        "bottleneck": max(phases, key=phases.__getitem__),
        "tokens_per_second": config.tokens_per_step / seconds,
        "mfu": flops_per_rank / seconds / (gpu.tflops * 1e12) if gpu else None,
        "hours": config.total_steps * seconds / 3600,
    }


def _fastest(config: RunConfig, cluster: Cluster, speeds: Speeds, machine: memory.Machine) -> dict[str, Any] | None:
    """The prediction for the fastest layout that fits. Of equally fast ones, it takes the nearest to the config."""
    predictions = [
        predict(changed, cluster, speeds) | {"changes": layouts.differences(config, changes)}
        for changes, changed in layouts.fitting(config, cluster.gpus, machine)
    ]
    return min(predictions, key=lambda found: (found["seconds"], len(found["changes"])), default=None)


def _passes(config: RunConfig, tokens: int) -> dict[str, float | None]:
    """None for data that is not prepared yet."""
    total, passes = sum(share.weight for share in config.data.shares), dict[str, float | None]()
    for share in config.data.shares:
        try:
            size = len(open_corpus(user_path(share.path), config.data.validation_fraction).train)
        except MissingData:
            size = 0
        passes[share.path] = tokens * share.weight / total / size if size else None
    return passes
