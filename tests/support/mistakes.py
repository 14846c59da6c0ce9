"""Known ways to get Megatron under DeepSpeed wrong, to prove that the parity tests would notice each."""

import dataclasses

import deepspeed
import torch.distributed as dist

from pretrain.parallel.layers import MegatronLayers
from pretrain.train import build
from pretrain.train.optim import engine


def _without_summing(patch, layers):
    join = build._sum_shared_gradients
    patch.setattr(
        build,
        "_sum_shared_gradients",
        lambda weights, *rest: join([w for w in weights if w.name.split(".")[-2] not in layers], *rest),
    )


def memory_norm_sees_only_local_heads(patch):
    _without_summing(patch, ["m_norm"])


def qk_norms_see_only_local_heads(patch):
    _without_summing(patch, ["q_norm", "k_norm"])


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
        lambda self, layer: dataclasses.replace(placement(self, layer), primary=self._rank == 0),
    )


def tables_are_sharded_over_the_whole_world(patch):
    def shard(module, groups, dtype):
        deepspeed.zero.Init(module=module, data_parallel_group=dist.group.WORLD, dtype=dtype)

    patch.setattr(build, "_shard_over_data_ranks", shard)


def each_engine_clips_alone(patch):
    patch.setattr(engine.Zero3, "before_step", lambda self, joint_norm: None)


def clip_is_left_at_deepspeeds_default(patch):
    settings = engine._deepspeed_config
    patch.setattr(engine, "_deepspeed_config", lambda *a, **k: settings(*a, **k) | {"gradient_clipping": 1.0})
