"""What a document mask or a window costs where FlashAttention cannot apply it."""

from pretrain.config.attention_kernel import HOPPER, chooses_flash, why_no_flash
from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import MASKED_QUERIES


def attends_in_blocks(config: RunConfig, on_gpu: bool) -> bool:
    """Whether SDPA takes a block of queries at a time, with a mask of its own."""
    generation, has_package = HOPPER if on_gpu else None, config.train.attention_kernel == "flash"
    has_flash = why_no_flash(config, generation) is None and chooses_flash(config, generation, has_package)
    return config.masks_attention and not has_flash


def mask_bytes(config: RunConfig, layout: Layout, on_gpu: bool) -> int:
    """SDPA turns a boolean mask into one of the model's dtype. A sequence of one block keeps that in every layer."""
    if not attends_in_blocks(config, on_gpu):
        return 0
    length, size = config.data.seq_len, config.train.bytes_per_value
    windows = config.model.architecture.windows
    masked = [window or length for window in windows if window or config.data.mask_documents]
    keys = min(max(masked) + MASKED_QUERIES, length) if masked else 0
    entries = min(length, MASKED_QUERIES) * keys * (layout.micro_batch_size if config.data.mask_documents else 1)
    is_kept = length <= MASKED_QUERIES and not config.train.recomputes_blocks
    return entries * (2 + size * (config.model.num_layers if is_kept else 1))
