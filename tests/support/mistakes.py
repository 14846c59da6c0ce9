"""Known ways to get Megatron under DeepSpeed wrong, to prove that the parity tests would notice each."""

import dataclasses
from types import SimpleNamespace

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from pretrain.model.context import WithinDocuments
from pretrain.model.delta_rule import delta_rule
from pretrain.optim import muon, whole_matrices
from pretrain.optim.backbone import BackboneOptimizer
from pretrain.parallel import context, experts, sharding
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import MegatronLayers
from pretrain.parallel.loss import ChunkedLoss
from pretrain.tables import row_exchange
from pretrain.tables.zero3 import engine
from pretrain.train import backbone_units, balance, build, trainer


def _without_summing(patch, layers):
    add_up = BackboneOptimizer._sum_over
    patch.setattr(
        BackboneOptimizer,
        "_sum_over",
        lambda self, group, weights: add_up(self, group, [w for w in weights if w.name.split(".")[-2] not in layers]),
    )


def memory_norm_sees_only_local_heads(patch):
    _without_summing(patch, ["m_norm"])


def qk_norms_see_only_local_heads(patch):
    _without_summing(patch, ["q_norm", "k_norm"])


def stream_norms_see_only_local_tokens(patch):
    _without_summing(patch, ["attn_norm", "mlp_norm"])


def replicated_kv_head_is_not_summed(patch):
    _without_summing(patch, ["k_proj"])


def heads_are_sliced_without_joining_gradients(patch):
    def sliced(self, rows):
        copies = self._groups.kv_replicas.size()
        return rows.chunk(self._size // copies, dim=-2)[self._rank // copies]

    patch.setattr(MegatronLayers, "own_kv_heads", sliced)


def split_weights_count_as_replicated(patch):
    placement = MegatronLayers.placement
    patch.setattr(
        MegatronLayers,
        "placement",
        lambda self, *weight: dataclasses.replace(placement(self, *weight), primary=self._rank == 0),
    )


def tables_are_sharded_over_the_whole_world(patch):
    def shard(module, groups, dtype):
        deepspeed.zero.Init(module=module, data_parallel_group=dist.group.WORLD, dtype=dtype)

    patch.setattr(build, "_shard_over_data_ranks", shard)


def the_tables_clip_by_their_own_norm(patch):
    patch.setattr(engine.Zero3, "before_step", lambda self, joint_norm: None)


def clip_is_left_at_deepspeeds_default(patch):
    settings = engine._deepspeed_config
    patch.setattr(engine, "_deepspeed_config", lambda *a, **k: settings(*a, **k) | {"gradient_clipping": 1.0})


def a_clip_of_zero_means_deepspeeds_default(patch):
    settings = engine._deepspeed_config

    def with_default(config, **options):
        return settings(config, **options) | {"gradient_clipping": config.optimizer.clip or 1.0}

    patch.setattr(engine, "_deepspeed_config", with_default)


def every_gradient_is_doubled(patch):
    """As when each of two tensor ranks counts the whole loss."""
    compute = ChunkedLoss.total_and_gradient
    patch.setattr(
        ChunkedLoss,
        "total_and_gradient",
        lambda self, hidden, targets, scale: compute(self, hidden, targets, 2 * scale),
    )


def gradients_accumulate_in_bf16(patch):
    """As under FSDP's default, which sums them in the weights' dtype."""
    policy = sharding.MixedPrecisionPolicy
    patch.setattr(
        sharding, "MixedPrecisionPolicy", lambda dtype, **options: policy(dtype, **options | {"reduce_dtype": dtype})
    )


def gradients_are_averaged_over_the_ranks(patch):
    """As under FSDP's default."""
    patch.setattr(FSDPModule, "set_gradient_divide_factor", lambda self, factor: None)


def every_copy_of_a_shard_counts_in_the_norm(patch):
    patch.setattr(backbone_units.dataclasses, "replace", _keeping("primary"))


def _keeping(field, replace=dataclasses.replace):
    return lambda value, **changes: replace(value, **{key: new for key, new in changes.items() if key != field})


def copies_never_add_up_their_gradients(patch):
    patch.setattr(ProcessGroups, "backbone_mesh", lambda self, device: DeviceMesh.from_group(self.shards, device.type))


def every_stretch_starts_at_position_zero(patch):
    split = trainer.split_contexts

    def with_first_rotation(contexts, length, group):
        tokens = length // group.size()
        return [
            own._replace(rotation=whole.rotation._make(angles[:, :tokens] for angles in whole.rotation))
            for own, whole in zip(split(contexts, length, group), contexts, strict=True)
        ]

    patch.setattr(trainer, "split_contexts", with_first_rotation)


def the_convolution_stops_at_the_cut(patch):
    earlier = context.AcrossTheCut.earlier

    def within_the_stretch(self, x, *arguments):
        return earlier(self._replace(depth=self.depth.minimum(torch.arange(x.shape[1]))), x, *arguments)

    patch.setattr(context.AcrossTheCut, "earlier", within_the_stretch)


def ngrams_stop_at_the_cut(patch):
    recent = trainer.recent_tokens_of

    def with_a_start_at_the_cut(batch, count):
        starts = np.zeros(batch.input_ids.shape, bool)
        starts[..., :: starts.shape[-1] // 2] = True
        return recent(dataclasses.replace(batch, document_starts=starts), count)

    patch.setattr(trainer, "recent_tokens_of", with_a_start_at_the_cut)


def swapped_gradients_stay_where_they_are(patch):
    patch.setattr(context._Swap, "backward", staticmethod(lambda ctx, gradient: (gradient, None)))


def fp8_input_gradients_are_not_summed(patch):
    patch.setattr(MegatronLayers, "_column_product", lambda self, x, weight: self._product(x, weight))


def row_gradients_travel_in_bf16(patch):
    exchange = row_exchange._all_to_all

    def rounded(rows, *counts):
        return exchange(rows.bfloat16() if rows.is_floating_point() else rows, *counts).to(rows.dtype)

    patch.setattr(row_exchange, "_all_to_all", rounded)


def muon_orthogonalises_each_shard_alone(patch):
    """As DeepSpeed's does, at TP2."""
    whole = muon.orthogonalize
    patch.setattr(muon, "orthogonalize", lambda x: torch.cat([whole(half) for half in x.chunk(2, dim=1)], dim=1))


def a_kv_heads_copy_gets_no_muon_update(patch):
    apply = whole_matrices.WholeMatrices.apply

    def only_primary(self, function, values):
        updates = apply(self, function, values)
        return [x.mul_(shard.placement.primary) for x, shard in zip(updates, self._shards, strict=True)]

    patch.setattr(whole_matrices.WholeMatrices, "apply", only_primary)


def ngrams_cross_documents(patch):
    recent = trainer.recent_tokens_of
    patch.setattr(
        trainer,
        "recent_tokens_of",
        lambda batch, count: recent(dataclasses.replace(batch, document_starts=None), count),
    )


def auxiliary_losses_are_dropped(patch):
    decode = trainer.Trainer.decode
    patch.setattr(trainer.Trainer, "decode", lambda *arguments: decode(*arguments)._replace(auxiliary_loss=None))


def each_rank_balances_its_own_tokens(patch):
    patch.setattr(balance, "dist", SimpleNamespace(all_reduce=lambda *_, **__: None))


def padding_counts_as_load(patch):
    add = balance.Balance.add
    patch.setattr(balance.Balance, "add", lambda self, routings, real: add(self, routings, torch.ones_like(real)))


def the_router_sees_only_its_ranks_experts(patch):
    _without_summing(patch, ["router"])


def experts_gradients_stay_where_they_are_computed(patch):
    def backward(ctx, gradient):
        return gradient.new_zeros(sum(ctx.way_back[1]), gradient.shape[1]), None, None, None

    patch.setattr(experts._Exchange, "backward", staticmethod(backward))


def the_state_crosses_documents(patch):
    patch.setattr(
        WithinDocuments,
        "scan",
        lambda self, writes: delta_rule(writes, torch.zeros_like(self.lookback.depth).bool())[0],
    )
