"""Builds one rank's shard of the model, under its engines. The weights are zero until initialised or loaded."""

from dataclasses import dataclass

import deepspeed
import torch
from torch import nn

from pretrain.config.schema import RunConfig
from pretrain.model.decoder import Decoder, LanguageModel
from pretrain.model.roles import SumOver, declared_weights
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import MegatronLayers, sum_gradient_over
from pretrain.parallel.loss import ChunkedLoss
from pretrain.train.optim.engine import Engine
from pretrain.train.optim.optimizers import require_each_weight_once
from pretrain.train.optim.weights import Weight
from pretrain.train.preflight import compute_dtype, uses_flash
from pretrain.train.tables.build import build_tables
from pretrain.train.tables.tables import Tables


@dataclass(frozen=True)
class ShardedModel:
    decoder: Decoder
    loss: ChunkedLoss
    backbone: Engine
    tables: Tables | None
    flash: bool

    @property
    def engines(self) -> list[Engine]:
        return [self.backbone, self.tables.engine] if self.tables else [self.backbone]


def build(config: RunConfig, groups: ProcessGroups, device: Device) -> ShardedModel:
    arch, dtype = config.model.architecture, compute_dtype(config)
    flash = uses_flash(config, device)
    device.prepare_for(dtype)
    layers = MegatronLayers(groups, dtype)
    with torch.device("meta"):
        model = LanguageModel(arch, layers).to(dtype)

    dense: list[Weight] = []
    table_weights: list[Weight] = []
    for name, module, role in declared_weights(model):
        placement = layers.placement(module)
        module.to_empty(device=device.torch)
        parameter = module.get_parameter("weight")
        nn.init.zeros_(parameter)  # padding rows must stay finite
        if role.is_table:
            _shard_over_data_ranks(module, groups, dtype)
        (table_weights if role.is_table else dense).append(Weight(name, parameter, role, placement))

    # The engine gets the parameters without their modules, whose ZeRO-3 hooks would break up the compiled graphs.
    holder = nn.ParameterList(weight.parameter for weight in dense)
    backbone = Engine(holder, dense, config, groups, device, resident=True, offload=False)
    for weight in dense:
        weight.parameter.grad_dtype = torch.float32
    tables = build_tables(model.model, table_weights, layers, config, groups, device) if table_weights else None
    require_each_weight_once(model, backbone.optimized + (tables.engine.optimized if tables else []))
    _sum_shared_gradients(dense, groups)
    if config.train.compile:
        _compile(model.model, whole_blocks=groups.tensor.size() == 1 and arch.residual == "sum")

    head = layers.placement(model.lm_head)
    loss = ChunkedLoss(
        model.lm_head.get_parameter("weight"),
        first_id=head.offset[0],
        real_rows=min(head.local[0], max(arch.vocab_size - head.offset[0], 0)),
        group=groups.tensor,
        chunk_tokens=config.train.loss_chunk_tokens,
        compiled=config.train.compile,
    )
    return ShardedModel(model.model, loss, backbone, tables, flash)


def _shard_over_data_ranks(module: nn.Module, groups: ProcessGroups, dtype: torch.dtype) -> None:
    """Done as soon as a table is allocated, so that no rank ever holds more than one unsharded table."""
    deepspeed.zero.Init(module=module, data_parallel_group=groups.data, dtype=dtype)


def _sum_shared_gradients(weights: list[Weight], groups: ProcessGroups) -> None:
    ranks = {SumOver.KV_REPLICAS: groups.kv_replicas, SumOver.ALL: groups.tensor}
    for weight in weights:
        if weight.role.sum_over is not SumOver.NONE:
            sum_gradient_over(ranks[weight.role.sum_over], weight.parameter)


def _compile(decoder: Decoder, whole_blocks: bool) -> None:
    """Collectives break a graph, and AttnRes gives each block its own, so with those only the parts are compiled."""
    decoder.norm.compile(dynamic=False)
    for block in decoder.blocks:
        if whole_blocks:
            block.compile(dynamic=False)
            continue
        block.attn_norm.compile(dynamic=False)
        block.mlp_norm.compile(dynamic=False)
        block.attn.mix = torch.compile(block.attn.mix, dynamic=False)  # type: ignore[method-assign]
        block.mlp.swiglu = torch.compile(block.mlp.swiglu, dynamic=False)  # type: ignore[method-assign]
