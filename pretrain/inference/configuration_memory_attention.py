"""The transformers config of an export."""

from typing import Any

from transformers import PreTrainedConfig

from pretrain.model.architecture import Architecture
from pretrain.model.keys import EXPORT_FORMAT_VERSION, MODEL_TYPE, architecture_fields


class MemoryAttentionConfig(PreTrainedConfig):
    """Keys that are not declared here are the optional fields of `Architecture`."""

    model_type = MODEL_TYPE
    keys_to_ignore_at_inference = ["cache"]
    attribute_map = {
        "num_attention_heads": "num_heads",
        "num_key_value_heads": "num_kv_heads",
        "sliding_window": "window_size",
    }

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
        self.num_kv_heads = self.num_kv_heads or self.num_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_heads
        super().__post_init__(**kwargs)

    def architecture(self) -> Architecture:
        fields = architecture_fields(dict(vars(self)))
        fields["memory_layers"] = tuple(fields.get("memory_layers") or ()) or None
        return Architecture(**fields)
