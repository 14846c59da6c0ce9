"""The transformers config of an export."""

from typing import Any

import transformers
from transformers import PreTrainedConfig

from pretrain.hf.model.keys import EXPORT_FORMAT_VERSION, LLAMA_KEYS, MODEL_TYPE, architecture_of, require_supported
from pretrain.model.spec.architecture import Architecture


class MemoryAttentionConfig(PreTrainedConfig):
    """Keys that are not declared here are the optional fields of `Architecture`."""

    model_type = MODEL_TYPE
    keys_to_ignore_at_inference = ["cache", "past_key_values"]
    attribute_map = LLAMA_KEYS

    format_version: int = EXPORT_FORMAT_VERSION
    attention: str = "memory"
    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_heads: int = 16
    num_kv_heads: int | None = None
    head_dim: int | None = None
    intermediate_size: int = 2816
    vocab_size: int = 32_000
    window_size: int | None = None
    # Whether the tables hold Norm(E), and the norm is gone.
    folded: bool = False
    # 8 or 4 if the tables are quantised.
    table_bits: int | None = None
    # What `from_pretrained` takes for `tables` and `recall` when it is not told.
    table_location: str = "device"
    cache_kind: str = "kv"
    # With merge_tokens.
    token_classes: str | None = None
    norm_eps: float = 1e-6
    rope_parameters: dict[str, Any] | None = None
    attention_dropout: float = 0.0
    # The sequence length of training. RoPE also works beyond it.
    max_position_embeddings: int = 2048
    initializer_range: float = 0.02
    use_cache: bool = True
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > EXPORT_FORMAT_VERSION:
            raise ValueError(
                f"This model has format version {self.format_version}, but this code reads only versions up to "
                f"{EXPORT_FORMAT_VERSION}. Upgrade pretrain."
            )
        self.format_version = EXPORT_FORMAT_VERSION  # the one that `save_pretrained` writes
        require_supported(vars(self) | kwargs)
        if self.cache_kind not in ("kv", "recall"):
            raise ValueError(f"cache_kind must be kv or recall, not {self.cache_kind!r}.")
        super().__post_init__(**kwargs)
        self.num_kv_heads = self.num_kv_heads or self.num_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_heads
        self.publish_models()

    def __setattr__(self, key: str, value: Any) -> None:
        """`from_pretrained(rope_parameters=...)` replaces the dictionary, which must not lose its rope_theta."""
        if key == "rope_parameters" and value and (theta := self.rope_theta):
            value = {"rope_theta": theta} | value
        super().__setattr__(key, value)

    @property
    def rope_theta(self) -> float | None:
        return (vars(self).get("rope_parameters") or {}).get("rope_theta")

    @rope_theta.setter
    def rope_theta(self, value: float) -> None:
        self.rope_parameters = (self.rope_parameters or {}) | {"rope_theta": value}

    def convert_rope_params_to_dict(self, **kwargs: Any) -> dict[str, Any]:
        return dict(super().convert_rope_params_to_dict(**{"rope_theta": self.default_theta} | kwargs))

    def publish_models(self) -> None:
        if getattr(self, "auto_map", None):
            from pretrain.hf.model.modeling import MemoryAttentionForCausalLM

            if __name__.startswith("transformers_modules."):
                MemoryAttentionForCausalLM.register_for_auto_class("AutoModelForCausalLM")
            publish(MemoryAttentionForCausalLM)

    def architecture(self) -> Architecture:
        return architecture_of(self)


def publish(model: type) -> None:
    """`transformers serve` looks for the class that config.json names in the transformers module alone.

    transformers replaces that module while it loads, and the old one stays in use, so this sets it on their type.
    """
    setattr(type(transformers), model.__name__, model)
