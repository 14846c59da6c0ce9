"""The settings that change a run's speed but not its result, and which of their values fit in memory."""

import itertools
from collections.abc import Iterator
from typing import Any

from pretrain.config.layout import layout_for, tensor_sizes
from pretrain.config.load import with_changes
from pretrain.config.schema import RunConfig
from pretrain.plan import memory

# Config values by dotted key.
Changes = dict[str, Any]


def choices(config: RunConfig, ranks: int, ranks_per_node: int) -> list[list[Changes]]:
    """For each setting, the values that can work on this many ranks."""
    tensors = [size for size in tensor_sizes(config.model.architecture) if ranks % size == ranks_per_node % size == 0]
    splits = [
        {"parallel.tensor": tensor, "parallel.sequence": sequence}
        for tensor in tensors
        for sequence in (False, True)
        if not sequence or (tensor > 1 and config.data.seq_len % tensor == 0)
    ]
    sizes = [
        {"train.micro_batch_size": 2**power} for power in range((config.train.global_batch_size - 1).bit_length() + 1)
    ]
    settings = [splits, sizes, [{"train.activation_checkpointing": value} for value in (False, True)]]
    if config.model.architecture.has_tables:
        other = memory.offload_change(config)
        current = config.parallel.model_dump()
        settings.append([{key: current[key.removeprefix("parallel.")] for key in other}, other])
    return settings


def fitting(config: RunConfig, ranks: int, machine: memory.Machine) -> Iterator[tuple[Changes, RunConfig]]:
    for parts in itertools.product(*choices(config, ranks, machine.ranks_on_host)):
        changes = {key: value for part in parts for key, value in part.items()}
        changed = with_changes(config, changes)
        if memory.overflow(changed, layout_for(changed, ranks), machine) is None:
            yield changes, changed


def differences(config: RunConfig, changes: Changes) -> Changes:
    """Those of `changes` that the config does not have already."""
    settings = config.model_dump()
    return {key: value for key, value in changes.items() if settings[key.split(".")[0]][key.split(".")[1]] != value}
