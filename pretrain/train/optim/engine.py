"""One DeepSpeed ZeRO-3 engine over a set of named parameters."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch import Tensor, nn

from pretrain.analysis.memory import REDUCE_BUCKET, SUB_GROUP
from pretrain.checkpoint.slices import TensorSlice, slices_of
from pretrain.config.schema import RunConfig
from pretrain.parallel.device import Device
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.layers import Placement
from pretrain.train.optim.zero_internals import Zero3

EVERYTHING = 2**62


class Weight(NamedTuple):
    name: str
    parameter: nn.Parameter
    placement: Placement
    # Data rank r holds share r + turn of the parameter.
    shard_shift: int = 0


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
        lr_scale: float = 1.0,
    ) -> None:
        self.weights, self._groups, self._device = weights, groups, device
        settings = config.optimizer
        matrices = [weight.parameter for weight in weights if len(weight.placement.whole) == 2]
        vectors = [weight.parameter for weight in weights if len(weight.placement.whole) == 1]
        parameter_groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": settings.weight_decay, "lr_scale": lr_scale},
            {"params": vectors, "weight_decay": 0.0, "lr_scale": lr_scale},
        ]
        parameter_groups = [group for group in parameter_groups if group["params"]]
        options: dict[str, Any] = {"lr": settings.lr, "betas": (settings.beta1, settings.beta2), "eps": settings.eps}
        if offload:
            self._adam = DeepSpeedCPUAdam(parameter_groups, adamw_mode=True, **options)
        else:
            self._adam = torch.optim.AdamW(parameter_groups, fused=True, **options)
        engine_config = _deepspeed_config(config, resident=resident, offload=offload, cuda=device.is_cuda)
        self.deepspeed, zero, _, _ = deepspeed.initialize(
            model=module, optimizer=self._adam, mpu=groups, config=engine_config, dist_init_required=False
        )
        self.zero = Zero3(zero)

    def slices(self, kind: str, *, primary_only: bool = False) -> Iterator[TensorSlice]:
        """Views of this rank's share of the fp32 weights, or of an Adam moment."""
        for name, parameter, place, shard_shift in self.weights:
            if place.primary or not primary_only:
                flat = self.zero.shard(parameter, kind)
                start = (self._groups.data.rank() + shard_shift) % self._groups.data.size() * len(flat)
                yield from slices_of(f"{kind}/{name}", flat, start, place.local, place.offset, place.whole)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Gradients add up in place, and are reduced at the end. Not after an error: that collective would hang."""
        self._open_block = self.deepspeed.coalesce_grad_reduction()
        self._open_block.__enter__()
        yield
        self._open_block.__exit__(None, None, None)

    @contextmanager
    def reducing_as_ready(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        """Around a step's last backward pass, so that gradients travel while earlier layers still compute."""
        with ExitStack() as hooks:
            for parameter in parameters if self._groups.data.size() > 1 else ():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self.zero.reduce_now))
            yield
        self.zero.reduce_waiting()

    def squared_gradient_norm(self) -> Tensor:
        """This rank's term of a sum over all ranks in which every value counts once."""
        counted = [weight.parameter for weight in self.weights if weight.placement.primary]
        zero = torch.zeros((), dtype=torch.float64, device=self._device.torch)
        return sum((term.to(zero.device) for term in self.zero.squared_gradient_norms(counted)), zero)

    def step(self, lr: float, joint_norm: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.zero.before_step(joint_norm)
        self.deepspeed.step()
        self.zero.gather_resident()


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
