"""Builds one rank's shard of the model, and its optimizers. The weights are zero until initialised or loaded."""

import functools
from dataclasses import dataclass

import deepspeed
import torch
from torch import nn

from pretrain.config.schema import RunConfig
from pretrain.model.decoder import Decoder, LanguageModel
from pretrain.model.spec.roles import SumOver
from pretrain.model.weights import declared_weights
from pretrain.optim.backbone import BackboneOptimizer
from pretrain.optim.buckets import Operand
from pretrain.optim.optimizers import require_each_weight_once
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.optim.weights import Weight
from pretrain.parallel.device import Device, compute_dtype
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import Fused, MegatronLayers
from pretrain.parallel.loss import ChunkedLoss
from pretrain.tables.build import Tables, build_tables
from pretrain.train.attention_kernel import uses_flash
from pretrain.train.start.graft import backbone_names


@dataclass(frozen=True)
class ShardedModel:
    decoder: Decoder
    loss: ChunkedLoss
    backbone: BackboneOptimizer
    tables: list[Tables]
    flash: bool

    @property
    def optimizers(self) -> list[ShardedOptimizer]:
        return [self.backbone, *(tables.state for tables in self.tables)]

    def wait(self) -> None:
        """Finishes what the last step left running behind it."""
        # The tables first, since the backbone's weights travel by themselves meanwhile.
        for tables in self.tables:
            tables.update.wait()
        self.backbone.wait()


def build(config: RunConfig, groups: ProcessGroups, device: Device) -> ShardedModel:
    arch, dtype = config.model.architecture, compute_dtype(config)
    flash = uses_flash(config, device.generation)
    device.prepare_for(dtype)
    layers = MegatronLayers(groups, dtype, device.torch, config.parallel.sequence)
    with torch.device("meta"):
        model = LanguageModel(arch, layers)

    frozen = backbone_names(arch) if config.train.freeze_backbone else set()
    dense: list[Weight] = []
    table_weights: dict[str, Weight] = {}
    for declared in declared_weights(model):
        (name, module, role), attribute = declared, declared.attribute
        placement = layers.placement(module, attribute)
        stays_on_host = role.is_table and config.keeps_tables_on_host
        if not stays_on_host:
            # Zeros, because padding must stay finite. A buffer becomes a frozen weight, and so is saved like one.
            setattr(module, attribute, nn.Parameter(torch.zeros(placement.local, dtype=dtype, device=device.torch)))
        weight = Weight(name, module.get_parameter(attribute), role, placement, frozen=role.is_buffer or name in frozen)
        if not role.is_table:
            dense.append(weight)
            continue
        table_weights[name.removeprefix("model.").removesuffix(".weight")] = weight
        if not stays_on_host:
            _shard_over_data_ranks(module, groups, dtype)

    summing_ranks = {SumOver.KV_REPLICAS: groups.kv_replicas, SumOver.ALL: groups.tensor}
    if config.parallel.sequence:
        summing_ranks[SumOver.SEQUENCE] = groups.tensor
    backbone = BackboneOptimizer(_operands(dense, layers.fused), config.optimizer, groups.data, summing_ranks)
    for module in (model.model.embeddings, *model.model.blocks):
        backbone.wait_before(module)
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
    optimizers = (backbone, *(table_set.state for table_set in tables))
    require_each_weight_once(model, [weight.parameter for optimizer in optimizers for weight in optimizer.weights])
    if config.train.compile:
        _compile(model.model, whole_blocks=groups.tensor.size() == 1 and arch.residual == "sum")

    head, head_weight = layers.placement(model.head), model.head.get_parameter("weight")
    loss = ChunkedLoss(
        head_weight,
        backbone.gradient_buffer(head_weight),
        first_id=head.offset[0],
        real_rows=min(head.local[0], max(arch.vocab_size - head.offset[0], 0)),
        group=groups.tensor,
        chunk_tokens=config.train.loss_chunk_tokens,
        compiled=config.train.compile,
        z_loss=config.optimizer.z_loss,
    )
    return ShardedModel(model.model, loss, backbone, tables, flash)


def _shard_over_data_ranks(module: nn.Module, groups: ProcessGroups, dtype: torch.dtype) -> None:
    """Done as soon as a table is allocated, so that no rank ever holds more than one unsharded table."""
    # By default it would replace torch.nn.functional.linear for good, with a slower function in Python.
    deepspeed.zero.Init(module=module, data_parallel_group=groups.data, dtype=dtype, mem_efficient_linear=False)


def _operands(weights: list[Weight], fusions: list[Fused]) -> list[Operand]:
    """In the order of `weights`, with each fusion where its first weight was."""
    operands = {weight.parameter: Operand(weight.parameter, [weight]) for weight in weights}
    for fused in fusions:
        first, *others = (projection.get_parameter("weight") for projection in fused.projections)
        members = [*operands[first].weights, *(operands.pop(other).weights[0] for other in others)]
        operands[first] = Operand(fused.weight, members)
    return list(operands.values())


def _compile(decoder: Decoder, whole_blocks: bool) -> None:
    """Collectives break a graph, and AttnRes gives each block its own, so with those only the parts are compiled."""
    decoder.norm.compile(dynamic=False)
    for block in decoder.blocks:
        if whole_blocks:
            # Not the module itself, whose hook waits for a collective.
            block.forward = torch.compile(block.forward, dynamic=False)  # type: ignore[method-assign]
            continue
        block.attn_norm.compile(dynamic=False)
        block.mlp_norm.compile(dynamic=False)
        for part in (block.attn, block.mlp):
            part.compile_pieces(functools.partial(torch.compile, dynamic=False))
