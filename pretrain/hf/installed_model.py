"""The model classes that transformers' Auto classes find once `pretrain` is imported."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from pretrain.checkpoint.model_code import require_same_model_code
from pretrain.config.plugin_files import Plugin, read_plugin
from pretrain.config.plugins import is_trusted, use_plugins
from pretrain.hf.export.remote_code import AUTO_MAP, write_code
from pretrain.hf.folder.origin import recorded_model_code
from pretrain.hf.folder.plugins import listed_files
from pretrain.hf.model import modeling as exported
from pretrain.hf.model.base_model import MemoryAttentionPreTrainedModel
from pretrain.hf.model.keys import architecture_of

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class Installed(MemoryAttentionPreTrainedModel):
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """The installed code runs in place of the export's own, so it must compute the same."""
        name = pretrained_model_name_or_path
        plugins = cls._use_plugins(name, kwargs)
        loaded = super().from_pretrained(name, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        require_same_model_code(recorded_model_code(vars(model.config)), architecture_of(model.config), name)
        model.base_model.plugins = plugins
        return loaded

    @classmethod
    def _use_plugins(cls, name: Any, options: dict[str, Any]) -> list[Plugin]:
        hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
        config = options.get("config")
        if not isinstance(config, PreTrainedConfig):
            config = cls.config_class.from_pretrained(config or name, **hub_options)
        if not (files := listed_files(config.to_dict())):
            return []
        if not (options.get("trust_remote_code") or is_trusted()):
            raise ValueError(
                f"{name} comes with Python code of its own: {', '.join(files.values())}. If you trust that code, pass "
                "trust_remote_code=True to run it."
            )
        plugins = [
            read_plugin(plugin, Path(str(cached_file(name, file, **hub_options)))) for plugin, file in files.items()
        ]
        return use_plugins(plugins, architecture_of(config).plugin_parts)

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """With the code, which transformers adds only to a model that was loaded as remote code."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        write_code(Path(save_directory), getattr(self.base_model, "plugins", ()))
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
