"""Which attention kernel a run uses."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pretrain.config.attention_kernel import HOPPER, chooses_flash, why_no_flash
from pretrain.config.schema import RunConfig
from pretrain.model import kernels
from pretrain.model.delta_rule import fla_kernel
from pretrain.parallel.device import Device

PREFERRED_ABOVE_CUDNN = 91500
# The generations for which torch has a grouped product.
GROUPED_KERNELS = (HOPPER, 10)
SDPA_KERNELS = {
    "_scaled_dot_product_cudnn_attention": "cuDNN's",
    "_scaled_dot_product_flash_attention": "FlashAttention 2",
    "_scaled_dot_product_efficient_attention": "the memory-efficient one",
    "_scaled_dot_product_flash_attention_for_cpu": "the fused one for CPUs",
}


def why_no_flash_attn(config: RunConfig, generation: int | None) -> str | None:
    return why_no_flash(config, generation, kernels.flash_attn is not None)


def uses_flash(config: RunConfig, generation: int | None) -> bool:
    return chooses_flash(config, generation, kernels.flash_attn is not None)


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func._opname)
        return func(*args, **(kwargs or {}))


def kernel_that_runs(config: RunConfig, device: Device, dtype: torch.dtype) -> str:
    """SDPA chooses by the GPU, cuDNN's version and its arguments, so this attends once and sees what it chose."""
    if uses_flash(config, device.generation):
        return "FlashAttention 2, from " + ("torch" if kernels.flash_attn is None else "flash-attn")
    arch, tokens = config.model.architecture, min(config.data.seq_len, 2 * kernels.MASKED_QUERIES)
    q, k = (
        torch.zeros(1, tokens, heads, arch.score_size, dtype=dtype, device=device.torch, requires_grad=True)
        for heads in (arch.num_heads // arch.num_kv_heads, 1)
    )
    mask = kernels.causal_mask(q[..., 0, 0], window=1 if config.masks_attention else None)
    with _Operators() as operators:
        kernels.attend(q, k, k, mask)
    name = next((name for operator, name in SDPA_KERNELS.items() if operator in operators.names), "the unfused one")
    cudnn = (torch.backends.cudnn.version() or 0) if device.generation == HOPPER else None
    if cudnn is not None and cudnn <= PREFERRED_ABOVE_CUDNN and name == "FlashAttention 2":
        name += (
            f". torch prefers cuDNN's faster one only above cuDNN 9.15, and has {cudnn // 10000}.{cudnn // 100 % 100}"
        )
    return f"SDPA, whose kernel is {name}"


def kernel_remarks(config: RunConfig, device: Device, dtype: torch.dtype) -> Iterator[str]:
    arch = config.model.architecture
    if arch.windows:
        yield f"Attention uses {kernel_that_runs(config, device, dtype)}."
    if arch.expert_layers and device.is_cuda and (dtype != torch.bfloat16 or device.generation not in GROUPED_KERNELS):
        yield "Experts are computed one by one, which is slow. torch groups them only in bf16, on Hopper and Blackwell."
    if arch.state_layers:
        plain = "plain torch, which is slow. Install fla-core, and train in bf16" if device.is_cuda else "plain torch"
        yield f"Linear attention uses {'flash-linear-attention' if fla_kernel(device.torch, dtype) else plain}."
