"""The plugins that a stored model cannot be built without."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.config.plugin_files import EXPORTED_PREFIX, Plugin, plugin_name, read_plugin
from pretrain.config.plugins import require_trust, use_plugins
from pretrain.hf.model.keys import MODEL_TYPE
from pretrain.model.spec.architecture import Architecture

# In an export's config.json, the names of those plugins.
PLUGINS_KEY = "plugins"


def listed_files(settings: dict[str, Any]) -> dict[str, str]:
    """By each plugin's name, its file in the export."""
    listed = settings.get(PLUGINS_KEY) if settings.get("model_type") == MODEL_TYPE else None
    names = [plugin_name(str(name)) for name in listed] if isinstance(listed, list) else []
    return {name: f"{EXPORTED_PREFIX}{name}.py" for name in names}


def listed_plugins(folder: Path, settings: dict[str, Any]) -> list[Plugin]:
    return [read_plugin(name, folder / file) for name, file in listed_files(settings).items()]


def use_stored_plugins(owner: Path, plugins: Sequence[Plugin], arch: Architecture) -> list[Plugin]:
    """Returns those that the model needs. If it needs none, none is run."""
    if not arch.plugin_parts:
        return []
    if plugins:
        require_trust(owner, [plugin.path for plugin in plugins])
    return use_plugins(plugins, arch.plugin_parts)
