"""How others' models spell what ours have: the paper author's format, Llama, Qwen3 and Qwen3-MoE."""

import math
from collections.abc import Callable
from typing import Any

from pretrain.common.errors import UserError
from pretrain.hf.model.keys import architecture_fields, rope_parameters
from pretrain.model.spec.architecture import FULL

AUTHORS_TYPE = "memory"
# The types whose tensors have Llama's names.
LLAMA_LIKE = ("llama", "qwen3", "qwen3_moe")
LLAMA_PARTS = {
    "embeddings": "embed_tokens",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn": "self_attn",
    "router": "gate",
}


def llama_name(name: str) -> str:
    return ".".join(LLAMA_PARTS.get(part, part) for part in name.split("."))


def names_by_expert(stack: str, experts: int) -> list[list[str]]:
    """A Qwen3-MoE's files have a tensor for each expert and projection. Those of one expert lie one above another."""
    owner, _, projections = stack.rpartition(".")
    kinds = projections.removesuffix("_proj").split("_")
    return [[f"{owner}.{expert}.{kind}_proj.weight" for kind in kinds] for expert in range(experts)]


def _authors_fields(settings: dict[str, Any]) -> dict[str, Any]:
    fields = architecture_fields(settings) | {"attention": "memory"}
    if fields.get("intermediate_size") is None:
        width = int(settings["hidden_size"] * (settings.get("hidden_ratio") or 4) * 2 / 3)
        fields["intermediate_size"] = math.ceil(width / 256) * 256
    return fields


def _llama_fields(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("sliding_window"):
        raise UserError("The model has a sliding_window, which transformers' Llama applies only to its cache.")
    if set(settings.get("layer_types") or ()) - {FULL}:
        raise UserError(f"The model has layer_types other than {FULL}, which its model_type does not compute.")
    return {key: settings[key] for key in ("hidden_size", "intermediate_size", "vocab_size")} | {
        "attention": "standard",
        "num_layers": settings["num_hidden_layers"],
        "num_heads": settings["num_attention_heads"],
        "num_kv_heads": settings.get("num_key_value_heads"),
        "head_dim": settings.get("head_dim"),
        "rope_theta": rope_parameters(settings)["rope_theta"],
        "norm_eps": settings.get("rms_norm_eps", 1e-6),
    }


def _qwen3_fields(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("use_sliding_window"):
        raise UserError("The model has use_sliding_window, but only a Qwen3 with full attention can be read.")
    return _llama_fields(settings) | {"qk_norm": True}


def _qwen3_moe_fields(settings: dict[str, Any]) -> dict[str, Any]:
    dense = sorted(settings.get("mlp_only_layers") or ())
    if settings.get("decoder_sparse_step", 1) != 1 or dense != list(range(len(dense))):
        raise UserError("The model has dense layers between those with experts, but only leading ones can be read.")
    return _qwen3_fields(settings) | {
        "num_experts": settings.get("num_local_experts") or settings["num_experts"],
        "experts_per_token": settings["num_experts_per_tok"],
        "expert_size": settings["moe_intermediate_size"],
        "router_renormalise": settings.get("norm_topk_prob", False),
        "dense_layers": len(dense),
    }


# By the model_type, what gives the keys of `model` from a config.json.
READERS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    AUTHORS_TYPE: _authors_fields,
    "llama": _llama_fields,
    "qwen3": _qwen3_fields,
    "qwen3_moe": _qwen3_moe_fields,
}
