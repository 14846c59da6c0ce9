"""The only module that uses DeepSpeed's undocumented names. Its test fails when an upgrade moves one of them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.utils import safe_get_local_grad
from torch import Tensor, nn

from pretrain.optim.norms import squared_norm

_SHARD_VIEWS = "safe_get_local_* copy a host shard to the GPU, and checkpoints need views of it in place."
_UNUSED_BUFFER = "Tables that exchange rows never use this buffer of 4 bytes per parameter, and no setting frees it."

# Attributes of the ZeRO-3 optimizer, and why no public interface serves in their place.
OPTIMIZER_NAMES = {
    "fp32_partitioned_groups_flat": _SHARD_VIEWS,
    "grad_position": _SHARD_VIEWS,
    "get_param_id": _SHARD_VIEWS,
    "averaged_gradients": "The step reads it, and only a backward pass through the engine would refill it.",
    "_fill_missing_grad_partitions": "It would zero the gradient of a table that autograd did not reach.",
    "_deferred_grad_scale": "It would apply the previous step's clipping to gradients that were written since.",
    "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition": _UNUSED_BUFFER,
    "grad_partitions_flat_buffer": _UNUSED_BUFFER,
    "grad_partitions_flat_buffers": _UNUSED_BUFFER,
    "_get_norm_groups": "An engine clips by its own gradient norm, and cannot be given one that includes the backbone.",
}
# The same for attributes that exist only with optimizer offload.
OFFLOAD_NAMES = {"norm_for_param_grads": "It was measured on the GPU. Any other way reads the host gradient again."}
# The same for attributes of a sharded parameter, of CPUAdam and of `deepspeed.ops`.
OTHER_NAMES = {
    "ds_tensor": "Rows are read from one rank's bf16 shard, and GatheredParameters would gather the whole table.",
    "ds_opt_adam": "CPUAdam's state_dict lacks its running powers of beta, so a resumed run would round differently.",
    "opt_id": "It names the CPUAdam instance for ds_opt_adam.",
    "__compatible_ops__": "No setting turns the shared-memory collectives off.",
}


def skip_shared_memory_collectives() -> None:
    """That CPU extension takes half a minute to build and leaves its buffers in /dev/shm."""
    # Replaced whole, because reading it makes DeepSpeed compile a trial program for extensions that we never use.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


def without_gradient_hooks() -> AbstractContextManager[Any]:
    """For building an engine that will `take_gradients_directly`. To add a hook, ZeRO-3 gathers the whole table.

    On a CPU that also starts an OpenMP team in gloo's thread, after which all teams sleep between operators.
    """
    return mock.patch.object(DeepSpeedZeroOptimizer_Stage3, "create_reduce_and_remove_grad_hooks", lambda _: None)


class Zero3:
    """Direct access to the shards of a ZeRO-3 optimizer, which wraps the torch optimizer `adam`."""

    def __init__(self, zero: Any, adam: Any, *, on_host: bool) -> None:
        if missing := [name for name in OPTIMIZER_NAMES if not hasattr(zero, name)]:
            raise RuntimeError(f"DeepSpeed {deepspeed.__version__} no longer has {', '.join(missing)}")
        self._zero, self._adam, self._on_host = zero, adam, on_host
        self._direct_gradients: list[Tensor] = []

    def allocate_moments(self) -> None:
        """Adam would create them in its first step, too late for a checkpoint to fill them."""
        for master in self._zero.fp32_partitioned_groups_flat:
            self._adam.state[master] = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
        self.set_update_count(0)

    def shard(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """This rank's flat fp32 shard of `weights`, `exp_avg` or `exp_avg_sq`, including its padding."""
        group, offset, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
        master = self._zero.fp32_partitioned_groups_flat[group]
        return (master if kind == "weights" else self._adam.state[master][kind]).detach().narrow(0, offset, size)

    def working_shard(self, parameter: Any) -> Tensor:
        """The same shard of the weights, on the device and in the dtype that the model computes with."""
        return parameter.ds_tensor.detach()

    def take_gradients_directly(self) -> None:
        """From now on the caller writes `gradient_shard`, and DeepSpeed neither reduces, copies nor clears it."""
        self._zero._fill_missing_grad_partitions = lambda: None
        self._zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition.clear()
        self._zero.grad_partitions_flat_buffer, self._zero.grad_partitions_flat_buffers = None, {}
        if self._on_host and torch.cuda.is_available():
            torch._C._host_emptyCache()  # that buffer was pinned, and torch would keep it for reuse
        masters = self._zero.fp32_partitioned_groups_flat
        self._direct_gradients = [master.grad if self._on_host else torch.zeros_like(master) for master in masters]

    def free_gradients_and_working_shards(self, parameters: Sequence[Any]) -> None:
        """For a caller that updates the fp32 shards itself. The engine can then neither step nor run a module."""
        self._direct_gradients = []
        for master in self._zero.fp32_partitioned_groups_flat:
            master.grad.untyped_storage().resize_(0)
            master.grad = None
        for parameter in parameters:
            parameter.ds_tensor.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def gradient_shard(self, parameter: nn.Parameter) -> Tensor:
        group, offset, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
        return self._direct_gradients[group].narrow(0, offset, size)

    def gradient_buffers(self) -> list[Tensor]:
        """With offload, those that the host holds."""
        return [master.grad for master in self._zero.fp32_partitioned_groups_flat if master.grad is not None]

    def set_update_count(self, updates: int) -> None:
        for master in self._zero.fp32_partitioned_groups_flat:
            # torch's fused AdamW keeps the count on the weights' device.
            count = updates if self._on_host else torch.tensor(float(updates), device=master.device)
            self._adam.state[master]["step"] = count

    def squared_gradient_norms(self, parameters: list[nn.Parameter]) -> list[Tensor]:
        """One term for each parameter's reduced gradient shard on this rank."""
        if not self._on_host:
            # All are fetched first, because each fetch waits for a CUDA stream.
            return list(map(squared_norm, [safe_get_local_grad(parameter) for parameter in parameters]))
        # A rank whose shard is all padding has no entry.
        norms = [self._zero.norm_for_param_grads.get(self._zero.get_param_id(parameter)) for parameter in parameters]
        return [norm.double() ** 2 for norm in norms if norm is not None]

    def before_step(self, joint_norm: float) -> None:
        """Makes DeepSpeed clip by `joint_norm` instead of its own norm, and skip the step if it is not finite."""
        self._zero._get_norm_groups = lambda: [torch.tensor(joint_norm)]
        if self._direct_gradients:
            self._zero._deferred_grad_scale.clear()
            self._zero.averaged_gradients = {group: [flat] for group, flat in enumerate(self._direct_gradients)}
        if self._on_host:
            # CPUAdam gets βᵗ by multiplying step by step, but by a power after a restart. Recreating it for every
            # step makes a resumed run round exactly as an uninterrupted one does.
            group = self._adam.param_groups[0]
            settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"], True, False)
            self._adam.ds_opt_adam.create_adam(self._adam.opt_id, *settings)
