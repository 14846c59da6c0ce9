"""How an export's config.json spells an architecture. It shares the keys of the paper author's code."""

import dataclasses
from typing import Any

from pretrain.model.spec.architecture import FULL, LINEAR, SLIDING, Architecture
from pretrain.model.spec.part import Cache

MODEL_TYPE = "memory_attention"
# Version 2 may have quantised tables, and RoPE's settings under `rope_parameters`. Version 3 may merge tokens.
EXPORT_FORMAT_VERSION = 3
RENAMED = {
    "num_layers": "num_hidden_layers",
    "gate": "use_gate",
    "window": "window_size",
    "tie_embeddings": "tie_word_embeddings",
}
LLAMA_KEYS = {
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "sliding_window": "window_size",
    "rms_norm_eps": "norm_eps",
}
# Keys by which similar models compute something that we cannot, and the values that mean what we do compute.
FIXED = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "qkv_bias": (False,),
    "mlp_bias": (False,),
    "elementwise_affine": (True,),
    "partial_rotary_factor": (1,),
}
# transformers and vLLM act on these wherever a config has them, even as null.
LEFT_OUT_IF_NONE = ("layer_types", "num_experts")


def config_keys(arch: Architecture) -> dict[str, Any]:
    fields = dataclasses.asdict(arch) | {"layer_types": arch.layer_types and list(arch.layer_types)}
    kept = {name: value for name, value in fields.items() if value is not None or name not in LEFT_OUT_IF_NONE}
    return {RENAMED.get(name, name): value for name, value in kept.items()}


def architecture_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """Llama's names for the same things count too."""
    keys = {field.name: RENAMED.get(field.name, field.name) for field in dataclasses.fields(Architecture)}
    settings = settings | {ours: settings[key] for key, ours in LLAMA_KEYS.items() if key in settings}
    settings |= {"rope_theta": rope_parameters(settings)["rope_theta"]}
    return {name: settings[key] for name, key in keys.items() if key in settings}


def rope_parameters(settings: dict[str, Any]) -> dict[str, Any]:
    """As transformers 5 spells them, from that spelling or the older ones."""
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    older = {"rope_type": rope.pop("type", "default"), "rope_theta": settings.get("rope_theta", 10_000.0)}
    return older | rope


def why_unsupported(settings: dict[str, Any]) -> str | None:
    rope = rope_parameters(settings)
    for key, values in FIXED.items():
        if (value := (settings | rope).get(key)) not in (None, *values):
            return f"it has {key} {value}, but only {values[0]} is supported"
    if settings.get("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
        return f"it has two values of rope_theta, {settings['rope_theta']} and {rope['rope_theta']}"
    window = settings.get("sliding_window", settings.get("window_size"))
    kinds = set(settings.get("layer_types") or ())
    if unknown := kinds - {FULL, SLIDING, LINEAR}:
        return f"it has layer_types with {min(unknown)}"
    if kinds and bool(window) != (SLIDING in kinds):
        return "it has layer_types that differ from its window, since either needs the other to slide"
    return None


def why_no_recall(arch: Architecture, settings: dict[str, Any]) -> str | None:
    if (rope_type := rope_parameters(settings)["rope_type"]) in ("dynamic", "longrope"):
        return f"{rope_type} RoPE turns a key by the length at which it was cached, which the cache does not store"
    return arch.why_not_cache(Cache.RECALL)


def require_supported(settings: dict[str, Any]) -> None:
    if reason := why_unsupported(settings):
        raise ValueError(f"This config cannot be used: {reason}.")


def architecture_of(config: Any) -> Architecture:
    """The model calls this itself, since transformers imports an export's config from another copy of the code."""
    settings = dict(vars(config))
    require_supported(settings)
    fields = architecture_fields(settings)
    fields["memory_layers"] = fields.get("memory_layers") or None
    return Architecture(**fields)
