"""The DeepSpeed ZeRO-3 engine that shards the tables and their optimizer state."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from pretrain.config.schema import RunConfig
from pretrain.optim.optimizers import build_adamw, set_learning_rate
from pretrain.optim.sharded import ShardedOptimizer
from pretrain.optim.weights import Weight
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.runtime.toolchain import needs_host_adam
from pretrain.tables.zero3.internals import Zero3, without_gradient_hooks

EVERYTHING = 2**62
# In elements. Both bound a temporary fp32 copy, of gradients being reduced and of gradients being applied.
REDUCE_BUCKET = 2**25
SUB_GROUP = 2**26


class Engine(ShardedOptimizer):
    def __init__(
        self, module: nn.Module, weights: Sequence[Weight], config: RunConfig, groups: ProcessGroups, device: Device
    ) -> None:
        self.weights, self._groups, self._device = weights, groups, device
        self.on_host, self._holds_state_only = config.parallel.offload_tables, config.updates_touched_rows
        rows, width = weights[0].placement.local
        self.shard_shape = rows // groups.data.size(), width
        by_rows = config.parallel.table_exchange == "rows"
        self._optimizer = build_adamw(config.optimizer, weights, cpu_adam=needs_host_adam(config))
        with without_gradient_hooks() if by_rows else nullcontext():
            self.deepspeed, zero, _, _ = deepspeed.initialize(
                model=module,
                optimizer=self._optimizer,
                mpu=groups,
                config=_deepspeed_config(config, cuda=device.is_cuda),
                dist_init_required=False,
            )
        self.zero = Zero3(zero, self._optimizer, on_host=self.on_host)
        if by_rows:
            self.zero.take_gradients_directly()
        if self._holds_state_only:
            self.zero.free_gradients_and_working_shards([weight.parameter for weight in weights])
        # Only now, so that the moments and those buffers never exist together.
        self.zero.allocate_moments()

    def shard(self, weight: Weight, kind: str) -> tuple[Tensor, int]:
        flat, data = self.zero.shard(weight.parameter, kind), self._groups.data
        return flat, (data.rank() + weight.shard_shift) % data.size() * len(flat)

    def set_update_count(self, updates: int) -> None:
        self.zero.set_update_count(updates)

    def copy_master_weights(self) -> None:
        if self._holds_state_only:
            return
        self.deepspeed.empty_partition_cache()
        for weight in self.weights:
            self.zero.working_shard(weight.parameter).copy_(self.zero.shard(weight.parameter, "weights"))

    def squared_gradient_norm(self) -> Tensor:
        """This rank's term of a sum over all ranks in which every value counts once."""
        counted = [weight.parameter for weight in self.weights if weight.placement.primary]
        zero = torch.zeros((), dtype=torch.float64, device=self._device.torch)
        return sum((term.to(zero.device) for term in self.zero.squared_gradient_norms(counted)), zero)

    def step(self, lr: float, joint_norm: float) -> None:
        set_learning_rate(self._optimizer, lr)
        self.zero.before_step(joint_norm)
        self.deepspeed.step()


def _deepspeed_config(config: RunConfig, *, cuda: bool) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        # Tables stay gathered from their look-up to their backward pass, and are not gathered twice.
        "stage3_max_reuse_distance": EVERYTHING,
        "stage3_max_live_parameters": EVERYTHING,
        "reduce_bucket_size": REDUCE_BUCKET,
        "sub_group_size": SUB_GROUP,
        "contiguous_gradients": False,
        "overlap_comm": False,
    }
    if config.parallel.offload_tables:
        # The touched update copies rows through small pinned buffers of its own.
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": cuda and not config.updates_touched_rows}
    return {
        # The trainer accumulates by itself, so to DeepSpeed every step is one micro-batch.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.optimizer.clip,
        "bf16": {"enabled": config.train.dtype == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # That timer synchronises the device on every forward pass.
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": zero,
        # The touched update never steps the optimizer, so torch's own holds the moments and CPUAdam is not compiled.
        "zero_force_ds_cpu_optimizer": needs_host_adam(config),
    }
