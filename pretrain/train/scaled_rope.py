"""RoPE's angles under `model.rope_scaling`. They come from the class that an export runs, so the two agree."""

import torch

from pretrain.config.schema import RunConfig
from pretrain.model.rope import Rotation


def scaled_rotation(config: RunConfig, device: torch.device, seq_len: int) -> Rotation | None:
    """For all positions of a sequence. None if RoPE is not scaled."""
    if (parameters := config.model.scaled_rope) is None:
        return None
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    head_dim = config.model.architecture.head_dim
    llama = LlamaConfig(head_dim=head_dim, max_position_embeddings=seq_len, rope_parameters=parameters)
    cos_and_sin = LlamaRotaryEmbedding(llama)(torch.empty(0), torch.arange(seq_len)[None])
    return Rotation(*(angles[:, :, None, : head_dim // 2].contiguous().to(device) for angles in cos_and_sin))
