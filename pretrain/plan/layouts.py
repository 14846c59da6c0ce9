"""The settings that change a run's speed but not its result, and which of their values fit in memory."""

import itertools
from collections.abc import Iterator
from typing import Any

from pretrain.common.errors import UserError
from pretrain.config.layout import Layout, expert_sizes, layout_for, tensor_sizes
from pretrain.config.load import with_changes
from pretrain.config.schema import RunConfig
from pretrain.plan.memory import Machine, overflow

# Config values by dotted key.
Changes = dict[str, Any]
# Sequences are split only while a rank keeps this many tokens of each. Fewer would leave its products too small.
SHORTEST_STRETCH = 8192


def choices(config: RunConfig, ranks: int, ranks_per_node: int) -> list[list[Changes]]:
    """For each setting, the values to try on this many ranks. Not every combination of them can work."""
    sizes = [
        {"train.micro_batch_size": 2**power} for power in range((config.train.global_batch_size - 1).bit_length() + 1)
    ]
    recomputations = [{"train.activation_checkpointing": value} for value in (False, "selective", True)]
    settings = [list(splits(config, ranks, ranks_per_node)), sizes, recomputations]
    if ranks > 1:
        kinds = ("optimizer", "hybrid", "full") if ranks > ranks_per_node else ("optimizer", "full")
        settings.append([{"parallel.sharding": kind} for kind in kinds])
    if config.model.architecture.expert_layers:
        sizes_of_experts = {*expert_sizes(config.model.architecture, 1, ranks_per_node), config.parallel.expert}
        settings.append([{"parallel.expert": size} for size in sorted(sizes_of_experts)])
    if config.model.architecture.has_tables and (other := offload_change(config)):
        current = config.parallel.model_dump()
        settings.append([{key: current[key.removeprefix("parallel.")] for key in other}, other])
    return settings


def splits(config: RunConfig, ranks: int, ranks_per_node: int) -> Iterator[Changes]:
    """Of a sequence's work between ranks."""
    length = config.data.seq_len
    contexts = [2**power for power in range(max(length // SHORTEST_STRETCH, 1).bit_length())]
    tensors = [size for size in tensor_sizes(config.model.architecture) if ranks % size == ranks_per_node % size == 0]
    for context, tensor in itertools.product(contexts, tensors):
        for sequence in (False, True) if tensor > 1 and length % tensor == 0 else (False,):
            yield {"parallel.tensor": tensor, "parallel.sequence": sequence, "parallel.context": context}


def offload_change(config: RunConfig) -> Changes:
    """Moves the tables' optimizer states to the other side. The touched update works only on the host."""
    if config.has_rowwise_tables:
        return {}
    update = {"parallel.table_update": "auto"} if config.parallel.table_update == "touched" else {}
    weights = {"parallel.table_weights": "auto"} if config.parallel.table_weights == "host" else {}
    return {"parallel.offload_tables": not config.parallel.offload_tables} | update | weights


def working_layout(config: RunConfig, ranks: int, ranks_per_node: int) -> Layout | None:
    try:
        return layout_for(config, ranks, ranks_per_node)
    except UserError:
        return None


def fits(config: RunConfig, ranks: int, machine: Machine) -> bool:
    layout = working_layout(config, ranks, machine.ranks_on_host)
    return layout is not None and overflow(config, layout, machine) is None


def fitting(config: RunConfig, ranks: int, machine: Machine) -> Iterator[tuple[Changes, RunConfig]]:
    for parts in itertools.product(*choices(config, ranks, machine.ranks_on_host)):
        changes = {key: value for part in parts for key, value in part.items()}
        # A micro-batch above a rank's share of the batch comes to the same as a smaller one.
        batch_shares = max(ranks // changes["parallel.tensor"] // changes["parallel.context"], 1)
        if changes["train.micro_batch_size"] // 2 * batch_shares >= config.train.global_batch_size:
            continue
        if fits(changed := with_changes(config, changes), ranks, machine):
            yield changes, changed


def differences(config: RunConfig, changes: Changes) -> Changes:
    """Those of `changes` that the config does not have already."""
    settings = config.model_dump()
    return {key: value for key, value in changes.items() if settings[key.split(".")[0]][key.split(".")[1]] != value}
