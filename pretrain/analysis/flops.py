"""The arithmetic of training, for MFU and for comparing runs by compute."""

from pretrain.analysis.counts import count_parameters
from pretrain.config.schema import RunConfig


def flops_per_token(config: RunConfig) -> int:
    """Six for each matrix weight, and attention with no discount for the causal mask, as MFU is usually published.

    Tables and the input embedding are looked up, not multiplied, so they count nothing. Nor does recomputation.
    """
    arch = config.model.architecture
    visible = min(config.data.seq_len, arch.window or config.data.seq_len)
    return 6 * count_parameters(arch).matrices + 12 * arch.num_layers * arch.hidden_size * visible
