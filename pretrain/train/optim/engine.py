"""One DeepSpeed ZeRO-3 engine over a set of named parameters."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from pretrain.analysis.memory import REDUCE_BUCKET, SUB_GROUP
from pretrain.checkpoint.slices import TensorSlice, slices_of
from pretrain.config.schema import RunConfig
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.train.optim.optimizers import build_optimizer, set_learning_rate
from pretrain.train.optim.weights import Weight
from pretrain.train.optim.zero_internals import Zero3

EVERYTHING = 2**62


class Engine:
    """`resident` parameters stay gathered between steps, so that only gradients and optimizer states are sharded."""

    def __init__(
        self,
        module: nn.Module,
        weights: Sequence[Weight],
        config: RunConfig,
        groups: ProcessGroups,
        device: Device,
        *,
        resident: bool,
        offload: bool,
    ) -> None:
        self.weights, self._groups, self._device, self._resident = weights, groups, device, resident
        self._optimizer = build_optimizer(config.optimizer, weights, on_host=offload)
        # Noted now, because DeepSpeed replaces them with its flat fp32 shards.
        self.optimized = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        engine_config = _deepspeed_config(config, resident=resident, offload=offload, cuda=device.is_cuda)
        self.deepspeed, zero, _, _ = deepspeed.initialize(
            model=module, optimizer=self._optimizer, mpu=groups, config=engine_config, dist_init_required=False
        )
        self.zero = Zero3(zero, self._optimizer)

    def slices(self, kind: str, *, primary_only: bool = False) -> Iterator[TensorSlice]:
        """Views of this rank's shards of the fp32 weights, or of an Adam moment."""
        for weight in self.weights:
            if weight.placement.primary or not primary_only:
                yield from self.slices_of(weight, kind)

    def slices_of(self, weight: Weight, kind: str) -> Iterator[TensorSlice]:
        flat, placement, data = self.zero.shard(weight.parameter, kind), weight.placement, self._groups.data
        start = (data.rank() + weight.shard_shift) % data.size() * len(flat)
        return slices_of(f"{kind}/{weight.name}", flat, start, placement.local, placement.offset, placement.whole)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Gradients accumulate in place and are reduced on exit, except after an error, when that would hang."""
        self._open_block = self.deepspeed.coalesce_grad_reduction()
        self._open_block.__enter__()
        yield
        self._open_block.__exit__(None, None, None)

    @contextmanager
    def reducing_as_ready(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        """Wraps a step's last backward pass, so that gradients are reduced while earlier layers still compute."""
        with ExitStack() as hooks:
            for parameter in parameters if self._groups.data.size() > 1 else ():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self.zero.reduce_now))
            yield
        self.zero.flush_bucket()

    def squared_gradient_norm(self) -> Tensor:
        """This rank's term of a sum over all ranks in which every value counts once."""
        counted = [weight.parameter for weight in self.weights if weight.placement.primary]
        zero = torch.zeros((), dtype=torch.float64, device=self._device.torch)
        return sum((term.to(zero.device) for term in self.zero.squared_gradient_norms(counted)), zero)

    def step(self, lr: float, joint_norm: float) -> None:
        set_learning_rate(self._optimizer, lr)
        self.zero.before_step(joint_norm)
        self.deepspeed.step()
        # DeepSpeed gathers them itself only after a step that it did not skip.
        self._gather_resident()

    def copy_master_weights(self) -> None:
        """Call this after writing to `slices("weights")`. It refreshes the weights that the model computes with."""
        self.deepspeed.empty_partition_cache()
        for weight in self.weights:
            self.zero.working_shard(weight.parameter).copy_(self.zero.shard(weight.parameter, "weights"))
        self._gather_resident()

    def _gather_resident(self) -> None:
        if self._resident:
            self.zero.gather([weight.parameter for weight in self.weights])


def _deepspeed_config(config: RunConfig, *, resident: bool, offload: bool, cuda: bool) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": 3,
        "stage3_param_persistence_threshold": EVERYTHING if resident else 0,
        # Tables stay gathered from their look-up to their backward pass, and are not gathered twice.
        "stage3_max_reuse_distance": EVERYTHING,
        "stage3_max_live_parameters": EVERYTHING,
        "reduce_bucket_size": REDUCE_BUCKET,
        "sub_group_size": SUB_GROUP,
        "contiguous_gradients": False,
        "overlap_comm": resident and cuda,
    }
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": cuda}
    return {
        # The trainer accumulates by itself, so to DeepSpeed every step is one micro-batch.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.optimizer.clip,
        "bf16": {"enabled": config.train.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # That timer synchronises the device on every forward pass.
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": zero,
    }
