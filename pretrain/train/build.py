"""Builds one rank's shard of the model, and its optimizers. The weights are zero until initialised or loaded."""

import functools
from dataclasses import dataclass

import deepspeed
import torch
from torch import nn

from pretrain.config.fp8 import require_fp8_device, require_torchao
from pretrain.config.layout import block_units, is_one_graph
from pretrain.config.schema import RunConfig
from pretrain.model.decoder import BlockGroup, Decoder, LanguageModel
from pretrain.model.spec.roles import SumOver
from pretrain.model.weights import DeclaredWeight, declared_weights
from pretrain.optim.backbone import BackboneOptimizer
from pretrain.optim.optimizers import require_each_weight_once
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.optim.weights import Weight
from pretrain.parallel.device import Device, compute_dtype
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import MegatronLayers, Product
from pretrain.parallel.loss import ChunkedLoss
from pretrain.parallel.sharding import Sharding
from pretrain.tables.build import Tables, build_tables
from pretrain.train.attention_kernel import uses_flash
from pretrain.train.backbone_units import shard_backbone
from pretrain.train.start.graft import backbone_names


@dataclass(frozen=True)
class ShardedModel:
    decoder: Decoder
    block_groups: list[BlockGroup]
    loss: ChunkedLoss
    sharding: Sharding
    backbone: BackboneOptimizer
    tables: list[Tables]
    flash: bool

    @property
    def optimizers(self) -> list[ShardedOptimizer]:
        return [self.backbone, *(tables.state for tables in self.tables)]

    def wait(self) -> None:
        """Finishes what the last step left running behind it."""
        for tables in self.tables:
            tables.update.wait()


def build(config: RunConfig, groups: ProcessGroups, device: Device) -> ShardedModel:
    arch, dtype = config.model.architecture, compute_dtype(config)
    flash = any(uses_flash(phase, device.generation) for phase in config.by_phase.values())
    device.prepare_for(dtype)
    layers = MegatronLayers(groups, dtype, config.parallel.sequence, device.take, _product(config, device))
    with torch.device("meta"):
        model = LanguageModel(arch, layers)

    declared = declared_weights(model)
    table_weights = {
        table.name.removeprefix("model.").removesuffix(".weight"): _table_weight(table, layers, config, groups, device)
        for table in declared
        if table.role.is_table
    }
    head = layers.placement(model.head)
    sharding = Sharding(groups, dtype, device.torch, config.parallel.sharding == "optimizer")
    frozen = backbone_names(arch) if config.train.freeze_backbone else set()
    dense = [weight for weight in declared if not weight.role.is_table]
    operands, block_groups = shard_backbone(
        model, dense, frozen, layers, sharding, block_units(config), groups, device.torch
    )

    summing_ranks = {SumOver.KV_REPLICAS: groups.kv_replicas, SumOver.ALL: groups.tensor}
    if config.parallel.sequence:
        summing_ranks[SumOver.SEQUENCE] = groups.tensor
    backbone = BackboneOptimizer(sharding, operands, config.optimizer, dtype, summing_ranks)
    tables = [
        build_tables(
            model.model,
            table_set,
            [table_weights[name] for name in table_set.module_names],
            layers,
            config,
            groups,
            device,
        )
        for table_set in arch.table_sets
    ]
    in_tables = [weight.parameter for table_set in tables for weight in table_set.state.weights]
    require_each_weight_once(model, [*(operand.parameter for operand in operands), *in_tables])
    if config.train.compile:
        _compile(model.model, config)

    loss = ChunkedLoss(
        model.head,
        first_id=head.offset[0],
        real_rows=min(head.local[0], max(arch.vocab_size - head.offset[0], 0)),
        group=groups.tensor,
        chunk_tokens=config.train.loss_chunk_tokens,
        compiled=config.train.compile,
        z_loss=config.optimizer.z_loss,
    )
    return ShardedModel(model.model, block_groups, loss, sharding, backbone, tables, flash)


def _product(config: RunConfig, device: Device) -> Product | None:
    if config.train.precision != "fp8":
        return None
    require_fp8_device(config, device.generation)
    require_torchao(config)
    from pretrain.parallel.fp8 import fp8_product

    return fp8_product(emulate=device.generation is None, compiled=config.train.compile)


def _table_weight(
    table: DeclaredWeight, layers: MegatronLayers, config: RunConfig, groups: ProcessGroups, device: Device
) -> Weight:
    placement, dtype = layers.placement(table.module), compute_dtype(config)
    if not config.keeps_tables_on_host:
        # Zeros, because padding must stay finite.
        table.module.weight = nn.Parameter(torch.zeros(placement.local, dtype=dtype, device=device.torch))
        _shard_over_data_ranks(table.module, groups, dtype)
    return Weight(table.name, table.module.get_parameter("weight"), table.role, placement)


def _shard_over_data_ranks(module: nn.Module, groups: ProcessGroups, dtype: torch.dtype) -> None:
    """Done as soon as a table is allocated, so that no rank ever holds more than one unsharded table."""
    # By default it would replace torch.nn.functional.linear for good, with a slower function in Python.
    deepspeed.zero.Init(module=module, data_parallel_group=groups.data, dtype=dtype, mem_efficient_linear=False)


def _compile(decoder: Decoder, config: RunConfig) -> None:
    decoder.norm.compile(dynamic=False)
    for block, spec in zip(decoder.blocks, decoder.specs, strict=True):
        if is_one_graph(config, spec):
            block.compile(dynamic=False)
            continue
        block.attn_norm.compile(dynamic=False)
        block.mlp_norm.compile(dynamic=False)
        for part in (block.attn, block.mlp):
            part.compile_pieces(functools.partial(torch.compile, dynamic=False))
