"""transformers' Llama in the shape of one of our models."""

from typing import Any

from transformers import LlamaConfig

from pretrain.model.spec.architecture import Architecture


def llama_config(arch: Architecture, context: int) -> Any:
    return LlamaConfig(
        hidden_size=arch.hidden_size,
        intermediate_size=arch.intermediate_size,
        num_hidden_layers=arch.num_layers,
        num_attention_heads=arch.num_heads,
        num_key_value_heads=arch.num_kv_heads,
        head_dim=arch.head_dim,
        tie_word_embeddings=arch.tie_embeddings,
        vocab_size=arch.vocab_size,
        max_position_embeddings=context,
        attn_implementation="sdpa",
    )
