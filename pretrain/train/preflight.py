"""Whether this machine can run a config: its GPUs, its attention kernel and its memory."""

import socket

import torch

from pretrain.analysis.memory import Machine, memory_advice
from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.errors import UserError
from pretrain.model.kernels import why_no_flash
from pretrain.parallel.device import Device
from pretrain.runtime.resources import has_gpu_driver, host_memory_bytes


def compute_dtype(config: RunConfig) -> torch.dtype:
    return torch.bfloat16 if config.train.precision == "bf16" else torch.float32


def uses_flash(config: RunConfig, device: Device) -> bool:
    arch = config.model.architecture
    reason = why_no_flash(device.torch, compute_dtype(config), arch.score_size)
    if reason and config.train.attention_kernel == "flash":
        raise UserError(f"train.attention_kernel asks for flash-attn, but {reason}. Set it to auto or sdpa.")
    if reason is None and config.train.attention_kernel == "auto":
        # On Hopper, SDPA runs cuDNN's kernel, which is reported to beat flash-attn 2 unless it needs a dense mask.
        is_hopper = torch.cuda.get_device_capability(device.torch)[0] == 9
        return not is_hopper or config.data.mask_documents or config.model.window is not None
    return config.train.attention_kernel == "flash"


def require_usable_gpus() -> None:
    """A job that holds GPUs must not quietly train on their node's CPUs."""
    if has_gpu_driver() and not torch.cuda.is_available():
        raise UserError(
            f"torch {torch.__version__} cannot use the GPUs of {socket.gethostname()}. Install a build for their "
            "driver. To train on the CPUs instead, set CUDA_VISIBLE_DEVICES to an empty string."
        )


def check_machine(config: RunConfig, layout: Layout, device: Device, ranks_on_host: int) -> None:
    require_usable_gpus()
    uses_flash(config, device)
    machine = Machine(device.memory_bytes, host_memory_bytes(), ranks_on_host)
    if config.train.check_memory and (problem := memory_advice(config, layout, machine)):
        raise UserError(f"{problem}\nThese figures are estimates. To try anyway, add --set train.check_memory=false")
