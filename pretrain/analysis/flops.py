"""The arithmetic of training, for MFU and for comparing runs by compute."""

from pretrain.analysis.counts import block_matrix_shapes, count_parameters
from pretrain.config.schema import RunConfig


def flops_per_token(config: RunConfig) -> int:
    """Six for each matrix weight, and attention with no discount for the causal mask, as MFU is usually published.

    Tables and the input embedding are looked up, not multiplied, so they count nothing. Nor does recomputation.
    """
    arch = config.model.architecture
    visible = min(config.data.seq_len, arch.window or config.data.seq_len)
    channels = arch.num_heads * (arch.score_size + arch.head_dim)
    return 6 * count_parameters(arch).matrices + 6 * arch.num_layers * channels * visible


def muon_flops_per_step(config: RunConfig) -> int:
    """Five Newton-Schulz iterations of three products each. They are not part of MFU."""
    shapes = block_matrix_shapes(config.model.architecture) if config.optimizer.name == "muon" else []
    return sum(5 * 2 * min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes)
