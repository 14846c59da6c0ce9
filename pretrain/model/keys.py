"""How an export's config.json spells an architecture. It shares the keys of the paper author's code."""

import dataclasses
from typing import Any

from .architecture import Architecture

MODEL_TYPE = "memory_attention"
EXPORT_FORMAT_VERSION = 1
RENAMED = {
    "num_layers": "num_hidden_layers",
    "gate": "use_gate",
    "window": "window_size",
    "tie_embeddings": "tie_word_embeddings",
}


def config_keys(arch: Architecture) -> dict[str, Any]:
    return {RENAMED.get(name, name): value for name, value in dataclasses.asdict(arch).items()}


def architecture_fields(settings: dict[str, Any]) -> dict[str, Any]:
    keys = {field.name: RENAMED.get(field.name, field.name) for field in dataclasses.fields(Architecture)}
    return {name: settings[key] for name, key in keys.items() if key in settings}
