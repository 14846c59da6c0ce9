"""The only module that reaches into DeepSpeed. tests/train/test_zero_internals.py fails if an upgrade moves a name."""

from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from pretrain.train.optim.norms import squared_norm

OPTIMIZER_NAMES = (
    "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition",
    "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads",
    "_deferred_grad_scale",
    "_fill_missing_grad_partitions",
    "_get_norm_groups",
    "averaged_gradients",
    "fp16_groups",
    "fp16_partitioned_groups_flat",
    "fp32_partitioned_groups_flat",
    "get_param_id",
    "grad_partitions_flat_buffer",
    "grad_partitions_flat_buffers",
    "grad_position",
    "ipg_buckets",
    "offload_optimizer",
    "optimizer",
    "persistent_parameters",
    "reduce_and_partition_stream",
    "reduce_independent_p_g_buckets_and_remove_grads",
)


def skip_shared_memory_collectives() -> None:
    """That CPU extension takes half a minute to build and leaves its buffers in /dev/shm."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Zero3:
    """A ZeRO-3 optimizer's shards. The `safe_*` accessors would copy each one from the host to the GPU."""

    def __init__(self, optimizer: Any) -> None:
        if missing := [name for name in OPTIMIZER_NAMES if not hasattr(optimizer, name)]:
            raise RuntimeError(f"DeepSpeed {deepspeed.__version__} no longer has {', '.join(missing)}")
        self._zero, self._adam = optimizer, optimizer.optimizer
        self._on_host = isinstance(self._adam, DeepSpeedCPUAdam)
        self._direct_gradients: list[Tensor] = []
        # Adam would create these in its first step, too late for a checkpoint to fill them.
        for master in optimizer.fp32_partitioned_groups_flat:
            self._adam.state[master] = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
        self.set_update_count(0)

    def shard(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """This rank's flat fp32 share of `weights`, `exp_avg` or `exp_avg_sq`, padding included."""
        group, offset, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
        master = self._zero.fp32_partitioned_groups_flat[group]
        return (master if kind == "weights" else self._adam.state[master][kind]).detach().narrow(0, offset, size)

    def working_shard(self, parameter: Any) -> Tensor:
        """The same share in the dtype that the model computes with, on the device."""
        return parameter.ds_tensor.detach()

    def take_gradients_directly(self) -> None:
        """From now on the caller writes `gradient_shard`, and DeepSpeed neither reduces, copies nor clears it."""
        zero = self._zero
        zero._fill_missing_grad_partitions = lambda: None
        zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition.clear()
        zero.grad_partitions_flat_buffer, zero.grad_partitions_flat_buffers = None, {}
        if self._on_host and torch.cuda.is_available():
            torch._C._host_emptyCache()  # that buffer was pinned, and torch would keep it for reuse
        masters = zero.fp32_partitioned_groups_flat
        self._direct_gradients = [master.grad if self._on_host else torch.zeros_like(master) for master in masters]

    def gradient_shard(self, parameter: nn.Parameter) -> Tensor:
        group, offset, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
        return self._direct_gradients[group].narrow(0, offset, size)

    def reduce_now(self, parameter: Tensor) -> None:
        """Inside `coalesce_grad_reduction`, for a gradient that is complete. The block's end reduces the rest."""
        if parameter.is_cuda and parameter.grad is not None:
            # DeepSpeed leaves this out on a rank whose shard is all padding, and frees a gradient still being read.
            parameter.grad.record_stream(self._zero.reduce_and_partition_stream)
        self._zero.reduce_independent_p_g_buckets_and_remove_grads(parameter)

    def reduce_waiting(self) -> None:
        """What `reduce_now` has left in a bucket that is not full. The block's end would add it a second time."""
        for dtype in self._zero.ipg_buckets:
            self._zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)

    def set_update_count(self, updates: int) -> None:
        for master in self._zero.fp32_partitioned_groups_flat:
            # torch's fused AdamW keeps the count beside the weights.
            count = updates if self._on_host else torch.tensor(float(updates), device=master.device)
            self._adam.state[master]["step"] = count

    def copy_master_weights(self) -> None:
        """Carry the fp32 master weights into the ones that the model computes with."""
        zero = self._zero
        for working, master in zip(zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True):
            working.data.copy_(master.data)
        for parameters in zero.fp16_groups:
            parameters[0].partition(parameters)
        self.gather_resident()

    def gather_resident(self) -> None:
        """DeepSpeed does this itself only at the end of a step that it did not skip."""
        absent = [p for p in self._zero.persistent_parameters if p.ds_status != ZeroParamStatus.AVAILABLE]
        if absent:
            absent[0].all_gather(absent)

    def squared_gradient_norms(self, parameters: list[nn.Parameter]) -> list[Tensor]:
        """Of this rank's reduced shards."""
        zero = self._zero
        if self._on_host:
            # Measured on the device as each gradient left it. A rank whose shard is all padding has no entry.
            measured = [zero.norm_for_param_grads.get(zero.get_param_id(p)) for p in parameters]
            return [norm.double() ** 2 for norm in measured if norm is not None]
        gradients = {
            id(parameter): gradient
            for index, group in enumerate(zero.fp16_groups)
            for parameter, gradient in zip(group, zero.averaged_gradients[index], strict=True)
        }
        return [squared_norm(gradients[id(p)]) for p in parameters]

    def before_step(self, joint_norm: float) -> None:
        """Have DeepSpeed clip by `joint_norm` in place of its own, and skip the step if that is not finite."""
        self._zero._get_norm_groups = lambda: [torch.tensor(joint_norm)]
        if self._direct_gradients:
            # The last step's clipping, which DeepSpeed would first apply to a gradient that it takes for the old one.
            self._zero._deferred_grad_scale.clear()
            self._zero.averaged_gradients = {group: [flat] for group, flat in enumerate(self._direct_gradients)}
        if self._on_host:
            # CPUAdam multiplies βᵗ up step by step but takes a power after a restart. Starting it afresh for every
            # step makes a resumed run round as an unbroken one does.
            group = self._adam.param_groups[0]
            settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"], True, False)
            self._adam.ds_opt_adam.create_adam(self._adam.opt_id, *settings)
