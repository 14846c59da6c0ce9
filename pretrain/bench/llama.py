"""transformers' Llama, or with experts its Qwen3-MoE, in the shape of one of our models."""

from typing import Any

from transformers import LlamaConfig, Qwen3MoeConfig

from pretrain.model.spec.architecture import Architecture


def llama_config(arch: Architecture, context: int) -> Any:
    return LlamaConfig(**_shape(arch, context))


def qwen3_moe_config(arch: Architecture, context: int) -> Any:
    return Qwen3MoeConfig(
        **_shape(arch, context),
        num_experts=arch.num_experts,
        num_experts_per_tok=arch.experts_per_token,
        moe_intermediate_size=arch.expert_size,
        norm_topk_prob=arch.router_renormalise,
        experts_implementation="grouped_mm",
    )


def _shape(arch: Architecture, context: int) -> dict[str, Any]:
    return {
        "hidden_size": arch.hidden_size,
        "intermediate_size": arch.intermediate_size,
        "num_hidden_layers": arch.num_layers,
        "num_attention_heads": arch.num_heads,
        "num_key_value_heads": arch.num_kv_heads,
        "head_dim": arch.head_dim,
        "tie_word_embeddings": arch.tie_embeddings,
        "vocab_size": arch.vocab_size,
        "max_position_embeddings": context,
        "attn_implementation": "sdpa",
    }
