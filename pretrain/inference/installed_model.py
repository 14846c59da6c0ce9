"""The model classes that transformers' Auto classes find once `pretrain` is imported."""

from pathlib import Path
from typing import Any

from pretrain.checkpoint.model_code import require_same_model_code
from pretrain.export.origin import recorded_model_code
from pretrain.export.remote_code import AUTO_MAP, write_code
from pretrain.inference import modeling_memory_attention as exported
from pretrain.inference.base_model import MemoryAttentionPreTrainedModel


class Installed(MemoryAttentionPreTrainedModel):
    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        """The installed code runs in place of the export's own, so it must compute the same."""
        loaded = super().from_pretrained(name, *args, **kwargs)
        config = (loaded[0] if isinstance(loaded, tuple) else loaded).config
        require_same_model_code(recorded_model_code(vars(config)), config.architecture(), name)
        return loaded

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """With the code, which transformers adds only to a model that was loaded as remote code."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        write_code(Path(save_directory))
        self.config.auto_map = dict(AUTO_MAP)
        super().save_pretrained(save_directory, *args, **kwargs)


class MemoryAttentionModel(exported.MemoryAttentionModel, Installed):
    pass


class MemoryAttentionForCausalLM(exported.MemoryAttentionForCausalLM, Installed):
    pass


class MemoryAttentionForSequenceClassification(exported.MemoryAttentionForSequenceClassification, Installed):
    pass


class MemoryAttentionForTokenClassification(exported.MemoryAttentionForTokenClassification, Installed):
    pass


class MemoryAttentionForQuestionAnswering(exported.MemoryAttentionForQuestionAnswering, Installed):
    pass
