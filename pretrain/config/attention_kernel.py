"""Whether a run's attention calls FlashAttention directly, and not through SDPA."""

from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig

# Generations of NVIDIA GPUs. A CPU has None.
AMPERE, HOPPER = 8, 9


def why_no_flash(config: RunConfig, generation: int | None, has_package: bool = True) -> str | None:
    if generation is None:
        return "it needs a CUDA device"
    if generation < AMPERE:
        return "it needs an Ampere or newer GPU"
    if config.train.dtype != "bf16":
        return "it needs bf16"
    if config.model.architecture.score_size > 256:
        return "it needs a head dimension of at most 256"
    return None if has_package else "it is not installed, or was built for another version of torch"


def chooses_flash(config: RunConfig, generation: int | None, has_package: bool) -> bool:
    """`has_package` says whether flash-attn is installed. torch has a copy of its own."""
    if config.train.attention_kernel == "flash":
        if reason := why_no_flash(config, generation, has_package):
            raise UserError(f"train.attention_kernel asks for flash-attn, but {reason}. Set it to auto or sdpa.")
        return True
    if config.train.attention_kernel == "sdpa" or why_no_flash(config, generation):
        return False
    if not has_package:
        # torch's copy does not pad a head to a multiple of 8, as flash-attn does.
        return config.masks_attention and config.model.architecture.score_size % 8 == 0
    # On Hopper SDPA can run cuDNN's kernel, which is reported to beat FlashAttention 2.
    return config.masks_attention or generation != HOPPER
