"""What to change when a run does not fit in memory."""

import bisect
from collections.abc import Iterator
from typing import Any

from pretrain.config.layout import Layout, expert_sizes, layout_for
from pretrain.config.load import as_overrides, with_changes
from pretrain.config.schema import RunConfig
from pretrain.plan.layouts import differences, fits, offload_change, splits
from pretrain.plan.memory import Machine, overflow


def memory_advice(config: RunConfig, layout: Layout, machine: Machine) -> str | None:
    """Why the run does not fit and what to change, or None if it fits."""
    if config.data.phases:
        advice = {
            n: memory_advice(own, layout_for(own, layout.ranks, machine.ranks_on_host), machine)
            for n, own in config.by_phase.items()
        }
        return next((f"In phase {number} (data.phases): {text}" for number, text in advice.items() if text), None)
    if (excess := overflow(config, layout, machine)) is None:
        return None
    fixes: list[str] = []
    for changes in _candidates(config, layout, machine):
        if fits(with_changes(config, changes), layout.ranks, machine):
            fixes.append(" ".join(f"--set {override}" for override in as_overrides(differences(config, changes))))
        if len(fixes := list(dict.fromkeys(fixes))) == 3:
            break
    for factor in (2, 4, 8, 16, 32, 64):
        if fits(config, layout.ranks * factor, machine):
            fixes = [*fixes[:2], f"{layout.ranks * factor} ranks, on {factor} times as many nodes"]
            break
    fixes = [*fixes[:3], *_fewer_rows(config, layout, machine)]
    if not fixes:
        return f"This run needs {excess}. No setting makes it fit. Use nodes with more memory, or a smaller model."
    return f"This run needs {excess}. It would fit with any one of these changes:" + "".join(
        f"\n  {fix}" for fix in fixes
    )


def _fewer_rows(config: RunConfig, layout: Layout, machine: Machine) -> Iterator[str]:
    """The most rows that the hashed tables can have. Unlike the other changes, this one alters the model."""
    for key in (["ngram_rows"] if config.model.ngram_orders else []) + (
        ["engram_rows"] if config.model.engram_layers else []
    ):

        def overflows(count: int, key: str = key) -> bool:
            return overflow(with_changes(config, {f"model.{key}": count}), layout, machine) is not None

        if most := bisect.bisect_left(range(1, getattr(config.model, key)), True, key=overflows):
            yield f"--set model.{key}={most}, which makes the model smaller"


def _candidates(config: RunConfig, layout: Layout, machine: Machine) -> Iterator[dict[str, Any]]:
    """Changes that leave the result as it is, cheapest first."""
    halves = range(1, layout.micro_batch_size.bit_length())
    yield from ({"train.micro_batch_size": layout.micro_batch_size >> shift} for shift in halves)
    yield offload_change(config)
    yield {"parallel.table_exchange": "rows"}
    if config.updates_touched_rows:
        yield {"parallel.table_weights": "host"}
    for size in expert_sizes(config.model.architecture, layout.tensor, layout.shards):
        if size > layout.expert:
            yield {"parallel.expert": size}
    yield {"train.activation_checkpointing": "selective"}
    yield {"parallel.sharding": "full"}
    yield {"train.activation_checkpointing": True}
    frugal = {"train.micro_batch_size": 1, "train.activation_checkpointing": True}
    yield frugal
    for split in splits(config, layout.ranks, machine.ranks_on_host):
        yield frugal | {"parallel.sharding": "full"} | split
