"""A few layers of a config, which train in seconds on the same kernels and collectives."""

import math
from typing import Any

from pretrain.config.layout import layout_for
from pretrain.config.load import with_changes
from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import LAYER_KEYS
from pretrain.model.spec.block import BlockSpec

# The second step's gradients depend on the first one's update.
STEPS = 2
# Of the vocabulary and of hashed tables. More would only make the checkpoints larger.
MOST_ROWS = 8192
FEWEST_EXPERTS = 4
# The plain path keeps whole sequences on one rank, in fp32.
LONGEST_ON_GPU, LONGEST_ON_CPU = 8192, 128


def sample_of(config: RunConfig, ranks: int, on_gpu: bool) -> RunConfig:
    """Each layer keeps its width. On a CPU the sequences are short and few."""
    layout, length = layout_for(config, ranks), config.data.seq_len
    micro_batch_size = layout.micro_batch_size
    model = _first_layer_of_each_kind(config) | {"vocab_size": min(config.model.vocab_size, MOST_ROWS)}
    if config.model.ngram_orders:
        model["ngram_rows"] = min(config.model.ngram_rows, MOST_ROWS)
    if config.model.engram_layers:
        model["engram_rows"] = min(config.model.engram_rows, MOST_ROWS)
    if config.model.num_experts:
        # Every token takes every expert, since a choice between them would turn on the last bit.
        model["num_experts"] = model["experts_per_token"] = math.lcm(layout.expert_ranks, FEWEST_EXPERTS)
    split = layout.tensor * layout.context
    length = min(length, LONGEST_ON_GPU // split * split if on_gpu else LONGEST_ON_CPU * split)
    if not on_gpu:
        micro_batch_size = min(micro_batch_size, 2)
    if config.model.window and length <= config.model.window < config.data.seq_len:
        model["window"] = length - 1
    train = {
        "steps": STEPS,
        "micro_batch_size": micro_batch_size,
        "global_batch_size": micro_batch_size * layout.batch_shares * min(layout.accumulation, 2),
        "stall_minutes": 5,
        **{"stop_at_step": None, "init_from": None, "branch_from": None, "graft": False},
    }
    others: dict[str, Any] = {"optimizer.warmup_steps": 0, "checkpoint.keep": 1}
    others |= {"wandb.mode": "disabled", "monitor.profile_steps": []}
    if config.has_rowwise_tables:
        # Gradients are compared by their first moments. The rows still travel as they would.
        others |= {"optimizer.table_optimizer": "adamw", "optimizer.table_betas": [0.9, 0.95]}
        others["parallel.table_weights"] = "host"
    return with_changes(config, {"model": model, "train": train, "data.seq_len": length} | others)


def _first_layer_of_each_kind(config: RunConfig) -> dict[str, Any]:
    """The second layer is kept too, since it reads another block."""
    arch = config.model.architecture
    firsts = {_kind_of(arch.blocks[layer]): layer for layer in reversed(range(arch.num_layers))}
    kept = sorted({*firsts.values(), min(1, arch.num_layers - 1)})
    changes: dict[str, Any] = {"num_layers": len(kept)}
    if config.model.layer_types:
        changes["layer_types"] = list(map(arch.layer_type, kept))
    changes["dense_layers"] = sum(layer < arch.dense_layers for layer in kept)
    for key in LAYER_KEYS:
        if listed := getattr(config.model, key):
            changes[key] = [kept.index(layer) for layer in listed if layer in kept]
    return changes


def _kind_of(block: BlockSpec) -> tuple[object, ...]:
    return *map(type, block.parts.values()), *(tables.kind for tables in block.tables), block.mixer.window
