"""Formats a plan for the terminal."""

from typing import Any

from pretrain.config.layout import Layout
from pretrain.config.load import as_overrides
from pretrain.report.table import Table


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _pace(prediction: dict[str, Any]) -> str:
    mfu = f"{prediction['mfu']:.1%} MFU, " if prediction["mfu"] else ""
    speed = f"{prediction['tokens_per_second']:,.0f} tokens/s"
    return f"{prediction['seconds']:,.3f} s per step ({mfu}{speed}, {prediction['hours']:,.1f} hours)"


def _prediction_rows(prediction: dict[str, Any], fastest: dict[str, Any] | None) -> list[tuple[str, str]]:
    phases = {name: seconds for name, seconds in prediction["phase_seconds"].items() if seconds}
    rows = [
        ("Predicted", _pace(prediction)),
        *(("", f"{seconds:>10.3f} s  {name}") for name, seconds in phases.items()),
    ]
    rows.append(
        ("Bottleneck", f"{prediction['bottleneck']}, {max(phases.values()) / prediction['seconds']:.0%} of a step")
    )
    host = (
        f"Python takes {prediction['host_seconds']:.3f} s a step, and the loader {prediction['loader_seconds']:.3f} s"
    )
    rows.append(("Host", host))
    if fastest and fastest["changes"]:
        options = " ".join(f"--set {override}" for override in as_overrides(fastest["changes"]))
        rows += [("Fastest layout", _pace(fastest)), ("", options)]
    return rows


def plan_text(plan: dict[str, Any]) -> str:
    cluster, count, memory = plan["cluster"], plan["parameters"], plan["memory"]
    rows = [
        ("Cluster", f"{cluster['gpus']} × {cluster['kind']}, {cluster['gpus_per_node']} per node"),
        ("Layout", str(Layout(**plan["layout"]))),
        ("Parameters", f"{count['total']:,} ({count['dense']:,} dense, {count['tables']:,} in tables)"),
        *([("", f"{count['active']:,} of the dense ones are active")] if count["active"] < count["dense"] else []),
        ("Steps", f"{plan['steps']:,}, for {plan['tokens']:,} tokens"),
    ]
    for path, passes in plan["passes"].items():
        rows.append(("Epochs", f"{passes:.2f} over {path}" if passes else f"unknown until {path} is prepared"))
    for place in ("device", "host"):
        if memory[place]:
            each, node = (_gib(memory[f"{place}_bytes_per_{unit}"]) for unit in ("rank", "node"))
            rows.append((f"{place.capitalize()} memory", f"{each} per rank, {node} per node"))
            rows += [("", f"{_gib(size):>12}  {purpose}") for purpose, size in memory[place].items()]
    traffic = {name: size for name, size in plan["traffic_bytes_per_rank"].items() if size}
    rows.append(("Communication", f"{_gib(sum(traffic.values()))} sent per rank per step"))
    rows += [("", f"{_gib(size):>12}  {name.replace('_', ' ')}") for name, size in traffic.items()]
    rows.append(("Checkpoint", _gib(plan["checkpoint_bytes"])))
    if plan["prediction"]:
        rows += _prediction_rows(plan["prediction"], plan["fastest"])
    verdict = plan["advice"] or f"The run fits on nodes with {cluster['host_gib']:g} GiB of host memory."
    phases = ["", _phases_table(plan).as_text()] if "phases" in plan else []
    lines = [*(f"{label:<15}{text}" for label, text in rows), *phases, "", verdict]
    if "traced" not in plan:
        return "\n".join([*lines, "All figures are calculated."])
    return "\n".join([*lines, "All figures above are calculated.", "", _traced_table(plan).as_text()])


def _phases_table(plan: dict[str, Any]) -> Table:
    def row(name: str, sequences: str, part: dict[str, Any], memory: str) -> list[str]:
        hours = f"{part['hours']:,.1f}" if part["hours"] else "–"
        speed = f"{part['tokens_per_second']:,.0f}" if part["hours"] else "–"
        return [name, sequences, f"{part['steps']:,}", f"{part['tokens']:,}", memory, speed, hours]

    rows = []
    for phase in plan["phases"]:
        memory = phase["memory"]["device_bytes_per_rank"] or phase["memory"]["host_bytes_per_rank"]
        rows.append(
            row(str(phase["phase"]), f"{phase['global_batch_size']:,} × {phase['seq_len']:,}", phase, _gib(memory))
        )
    header = ["phase", "batch", "steps", "tokens", "memory per rank", "tokens/s", "hours"]
    notes = [f"The layout, memory, communication and prediction above are those of phase {plan['phase']}."]
    return Table(header, [*rows, row("all", "", plan, "")], notes)


def _traced_table(plan: dict[str, Any]) -> Table:
    traced, prediction, traffic = plan["traced"], plan["prediction"] or {}, plan["traffic_bytes_per_rank"]
    tensors = sum(size for purpose, size in plan["memory"]["device"].items() if purpose != "libraries")
    first = plan.get("phases", [plan])[0]
    flops = first["flops_per_token"] * first["tokens"] / first["steps"] / plan["cluster"]["gpus"]
    sent = sum(traffic.values()) - traffic["host_and_device"]
    figures = [
        ("peak memory of tensors, GiB", traced["peak_device_bytes"], tensors, 2**30, 2),
        ("TFLOPs", traced["flops"], flops, 1e12, 2),
        ("collectives", traced["collectives"], None, 1, 0),
        ("sent, GiB", traced["collective_bytes"], sent, 2**30, 2),
        ("kernel launches", traced["launches"], prediction.get("launches"), 1, 0),
        ("waits of the host", traced["host_waits"], None, 1, 0),
        ("Python, ms", traced["host_seconds"], prediction.get("host_seconds"), 1e-3, 0),
        ("loader, ms", traced["loader_seconds"], prediction.get("loader_seconds"), 1e-3, 0),
    ]
    rows = [
        [name, *(f"{value / unit:,.{digits}f}" if value else "–" for value in values)]
        for name, *values, unit, digits in figures
    ]
    notes = [
        "The traced FLOPs include recomputation and Muon, which MFU leaves out.",
        "The two traced times were measured on this machine's CPU.",
    ]
    return Table(["One step of rank 0", "traced", "calculated"], rows, notes)


def sweep_plan_text(plan: dict[str, Any]) -> str:
    rows = [
        [rung["name"], str(rung["runs"]), f"{rung['hours_per_run']:,.2f}", f"{rung['hours']:,.1f}"]
        for rung in plan["rungs"]
    ]
    rows.append(["all", str(plan["runs"]), "", f"{plan['hours']:,.1f}"])
    notes = [f"{rung['name']} does not fit in memory." for rung in plan["rungs"] if not rung["fits"]]
    notes.append(
        f"Each run takes {plan['cluster']['gpus']} × {plan['cluster']['kind']}. All figures are calculated, and leave "
        "out start-up, validation and evaluation."
    )
    return Table(["variant", "runs", "hours each", "hours"], rows, notes).as_text()
