"""The model class that `AutoModelForCausalLM` finds once `pretrain` is imported."""

from pathlib import Path
from typing import Any

from pretrain.export.remote_code import AUTO_MAP, write_code
from pretrain.inference import modeling_memory_attention as exported


class MemoryAttentionForCausalLM(exported.MemoryAttentionForCausalLM):
    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """With the code, which transformers adds only to a model that was loaded as remote code."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        write_code(Path(save_directory))
        self.config.auto_map = dict(AUTO_MAP)
        super().save_pretrained(save_directory, *args, **kwargs)
