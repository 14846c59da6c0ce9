"""The config class that `AutoConfig` finds once `pretrain` is imported."""

import importlib
from typing import Any

from transformers.models.auto.configuration_auto import AutoConfig

from pretrain.inference import configuration_memory_attention as flat


class MemoryAttentionConfig(flat.MemoryAttentionConfig):
    def __post_init__(self, **kwargs: Any) -> None:
        # Only now, so that a program that never meets one of our models never imports the modelling code.
        importlib.import_module("pretrain.inference.installed_model")
        super().__post_init__(**kwargs)


AutoConfig.register(MemoryAttentionConfig.model_type, MemoryAttentionConfig, exist_ok=True)
