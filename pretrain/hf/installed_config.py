"""The config class that `AutoConfig` finds once `pretrain` is imported."""

import functools
from typing import Any

from transformers.models.auto.configuration_auto import AutoConfig

from pretrain.hf.model import configuration as exported


class MemoryAttentionConfig(exported.MemoryAttentionConfig):
    def publish_models(self) -> None:
        exported.publish(_register_models())


@functools.cache
def _register_models() -> Any:
    """Runs when the first config is made, so a program that never loads our models never imports their code."""
    import transformers

    from pretrain.hf import installed_model
    from pretrain.hf.export.remote_code import MODEL_CLASSES

    for auto_class, name in MODEL_CLASSES.items():
        model = getattr(installed_model, name)
        model.config_class = MemoryAttentionConfig
        getattr(transformers, auto_class).register(MemoryAttentionConfig, model, exist_ok=True)
    return installed_model.MemoryAttentionForCausalLM


AutoConfig.register(MemoryAttentionConfig.model_type, MemoryAttentionConfig, exist_ok=True)
