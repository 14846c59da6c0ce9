"""Whether this machine can run a config: its GPUs, its attention kernel and its memory."""

import socket

import torch

from pretrain.common.errors import UserError
from pretrain.config.fp8 import require_fp8_device, require_torchao
from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.parallel.device import Device
from pretrain.plan.advice import memory_advice
from pretrain.plan.memory import Machine
from pretrain.runtime.resources import has_gpu_driver, host_memory_bytes
from pretrain.train.attention_kernel import uses_flash


def require_usable_gpus() -> None:
    """A job that holds GPUs must not quietly train on their node's CPUs."""
    if has_gpu_driver() and not torch.cuda.is_available():
        raise UserError(
            f"torch {torch.__version__} cannot use the GPUs of {socket.gethostname()}. Install a build for their "
            "driver. To train on the CPUs instead, set CUDA_VISIBLE_DEVICES to an empty string."
        )


def check_machine(config: RunConfig, layout: Layout, device: Device, ranks_on_host: int) -> None:
    require_usable_gpus()
    uses_flash(config, device.generation)
    require_fp8_device(config, device.generation)
    require_torchao(config)
    machine = Machine(device.memory_bytes, host_memory_bytes(), ranks_on_host)
    if config.train.check_memory and (problem := memory_advice(config, layout, machine)):
        raise UserError(f"{problem}\nThese figures are estimates. To try anyway, add --set train.check_memory=false")
