"""The config class that `AutoConfig` finds once `pretrain` is imported."""

import functools
from typing import Any

from transformers.models.auto.configuration_auto import AutoConfig

from pretrain.inference import configuration_memory_attention as exported


class MemoryAttentionConfig(exported.MemoryAttentionConfig):
    def __post_init__(self, **kwargs: Any) -> None:
        _register_model()
        super().__post_init__(**kwargs)


@functools.cache
def _register_model() -> None:
    """Runs when the first config is made, so a program that never loads our models never imports their code."""
    from transformers import AutoModelForCausalLM

    from pretrain.inference.installed_model import MemoryAttentionForCausalLM

    MemoryAttentionForCausalLM.config_class = MemoryAttentionConfig
    AutoModelForCausalLM.register(MemoryAttentionConfig, MemoryAttentionForCausalLM, exist_ok=True)


AutoConfig.register(MemoryAttentionConfig.model_type, MemoryAttentionConfig, exist_ok=True)
