"""Builds an optimizer from its config and the roles of its weights."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch import nn

from pretrain.config.schema import OptimizerConfig
from pretrain.model.spec.roles import OptimizerGroup
from pretrain.optim.weights import Weight

# One entry of a torch optimizer's `param_groups`.
ParamGroup = dict[str, Any]


class GroupSettings(NamedTuple):
    lr_scale: float
    weight_decay: float
    betas: tuple[float, float]


def group_settings(config: OptimizerConfig) -> dict[OptimizerGroup, GroupSettings]:
    """For the weights that AdamW steps."""
    usual = GroupSettings(1.0, config.weight_decay, (config.beta1, config.beta2))
    table_decay = config.weight_decay if config.table_weight_decay is None else config.table_weight_decay
    return {
        OptimizerGroup.BLOCK_MATRIX: usual._replace(lr_scale=config.matrix_lr_scale),
        OptimizerGroup.INPUT_EMBEDDING: usual._replace(lr_scale=config.embedding_lr_scale),
        OptimizerGroup.LM_HEAD: usual,
        OptimizerGroup.TABLE: GroupSettings(config.table_lr_scale, table_decay, config.betas_of_tables),
        OptimizerGroup.VECTOR: usual._replace(weight_decay=0.0),
    }


def takes_adamw(config: OptimizerConfig, weight: Weight) -> bool:
    return config.name == "adamw" or weight.role.optimizer_group is not OptimizerGroup.BLOCK_MATRIX


def param_groups(config: OptimizerConfig, weights: Sequence[Weight]) -> list[ParamGroup]:
    """Weights with equal settings share an entry, since ZeRO-3 flattens and steps each entry separately."""
    settings, members = group_settings(config), defaultdict(list)
    for weight in weights:
        members[settings[weight.role.optimizer_group]].append(weight.parameter)
    return [{"params": parameters, **shared._asdict()} for shared, parameters in members.items()]


def build_adamw(config: OptimizerConfig, weights: Sequence[Weight], *, cpu_adam: bool) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": config.lr, "betas": (config.beta1, config.beta2), "eps": config.eps}
    if cpu_adam:
        return DeepSpeedCPUAdam(param_groups(config, weights), adamw_mode=True, **options)
    return torch.optim.AdamW(param_groups(config, weights), fused=True, **options)


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def require_each_weight_once(model: nn.Module, optimized: Iterable[torch.Tensor]) -> None:
    """A weight in no group would never train, and a weight in two would be stepped twice."""
    counts = Counter(map(id, optimized))
    for name, parameter in model.named_parameters():
        if (count := counts[id(parameter)]) != 1:
            raise RuntimeError(f"{name} is in {count} optimizer groups, and must be in exactly one.")
