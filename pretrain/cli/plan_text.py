"""Formats a plan for the terminal."""

from typing import Any

from pretrain.config.layout import Layout


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def plan_text(plan: dict[str, Any]) -> str:
    cluster, count, memory = plan["cluster"], plan["parameters"], plan["memory"]
    rows = [
        ("Cluster", f"{cluster['gpus']} × {cluster['kind']}, {cluster['gpus_per_node']} per node"),
        ("Layout", str(Layout(**plan["layout"]))),
        ("Parameters", f"{count['total']:,} ({count['dense']:,} dense, {count['tables']:,} in tables)"),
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
    if plan["hours"] is not None:
        speed = f"{plan['tokens_per_second']:,.0f} tokens/s"
        rows.append(("Time", f"{plan['hours']:,.1f} hours if the MFU is {cluster['mfu']:.0%} ({speed})"))
    verdict = plan["advice"] or f"The run fits on nodes with {cluster['host_gib']:g} GiB of host memory."
    return "\n".join([*(f"{label:<15}{text}" for label, text in rows), "", verdict, "All figures are calculated."])
