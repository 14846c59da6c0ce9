"""Which settings affect a run's result. Resuming, sweeps and comparisons all decide by this."""

from collections.abc import Container
from typing import Any

from pretrain.config.schema import RunConfig

TABLE_KEYS = (
    "optimizer.table_lr_scale",
    "optimizer.table_weight_decay",
    "optimizer.table_betas",
    "optimizer.table_optimizer",
)
# Fixed within a run, but they shape no weight, so a branch may change them.
ROPE_SETTINGS = ("model.rope_theta", "model.sliding_rope_theta", "model.rope_scaling")
SCHEDULE_KEYS = ("optimizer.decay_fraction", "optimizer.final_lr_ratio")
IDLE_UNDER_SCHEDULE = {"wsd": (), "cosine": ("optimizer.decay_fraction",)}
BALANCE_KEYS = {"loss": "optimizer.balance_loss", "bias": "optimizer.balance_rate"}
TABLE_SWITCHES = ("model.attention", "model.engram_layers", "model.per_layer_size")


def fixed_settings(config: RunConfig) -> dict[str, Any]:
    """Those that can never change within a run. Neither optimizer can continue from the other's state."""
    model = {f"model.{key}": value for key, value in vars(config.model.architecture).items()}
    model["model.rope_scaling"] = config.model.scaled_rope
    optimizer = {"optimizer.name": config.optimizer.name, "train.freeze_backbone": config.train.freeze_backbone}
    optimizer["optimizer.table_optimizer"] = "rowwise" if config.has_rowwise_tables else "adamw"
    return {"seed": config.seed, **model, **optimizer}


def recipe_settings(config: RunConfig) -> dict[str, Any]:
    """Those that can change with --allow-changes."""
    idle = idle_keys(config)
    optimizer = {f"optimizer.{key}": value for key, value in config.optimizer.model_dump().items()}
    return {key: value for key, value in optimizer.items() if key not in idle} | {
        "train.global_batch_size": config.train.global_batch_size,
        "train.precision": config.train.precision,
        "data.seq_len": config.data.seq_len,
        "data.mask_documents": config.data.mask_documents,
    }


def training_settings(config: RunConfig) -> dict[str, Any]:
    """All that decide the final weights, apart from the paths of files."""
    budget = {"train.tokens": config.total_tokens}
    course = {"data.phases": phase_settings(config), "data.skip_batches": config.data.skip_batches}
    return fixed_settings(config) | recipe_settings(config) | budget | course


def phase_settings(config: RunConfig) -> list[dict[str, int]]:
    """Of the phases after the first, apart from their data."""
    later = zip(config.data.phases, list(config.by_phase.values())[1:], strict=True)
    return [
        {"after_tokens": phase.after_tokens, "seq_len": own.data.seq_len, "batch": own.train.global_batch_size}
        for phase, own in later
    ]


def validation_settings(config: RunConfig) -> dict[str, Any]:
    return {"validation.tokens": config.validation.tokens, "validation.test_split": config.validation.test_split}


def idle_keys(config: RunConfig, varied: Container[str] = ()) -> list[str]:
    """Keys that do nothing in this config, unless the choice that they depend on is among the `varied`."""
    is_muon = config.optimizer.name == "muon"
    choices = {
        TABLE_SWITCHES: (not config.model.architecture.has_tables, TABLE_KEYS),
        ("model.num_experts",): (not config.model.num_experts, (*BALANCE_KEYS.values(), "optimizer.router_z_loss")),
        ("model.balance",): (True, [key for kind, key in BALANCE_KEYS.items() if kind != config.model.balance]),
        ("optimizer.name",): (True, ("optimizer.matrix_lr_scale" if is_muon else "optimizer.muon_lr",)),
        ("optimizer.schedule",): (True, IDLE_UNDER_SCHEDULE.get(config.optimizer.schedule, SCHEDULE_KEYS)),
    }
    idle = (keys for switches, (unused, keys) in choices.items() if unused and not any(s in varied for s in switches))
    return list(dict.fromkeys(key for keys in idle for key in keys))
