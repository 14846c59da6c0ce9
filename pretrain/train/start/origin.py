"""What a run with this config would be made from today. The data's part is `RunData.origin`."""

from contextlib import suppress
from typing import Any

from pretrain.checkpoint.model_code import model_origin
from pretrain.checkpoint.plugin_code import plugin_code
from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.data import hub
from pretrain.hf.folder.reader import weights_digest


def code_origin(config: RunConfig) -> dict[str, Any]:
    """The config's plugins must have been loaded. They are tried first, so that a faulty one is named."""
    return plugin_code(config) | model_origin(config.model.architecture)


def weights_origin(config: RunConfig) -> dict[str, Any]:
    """Empty if the initial weights are no longer there, or are those of a branch's parent."""
    if config.train.branch_from:
        return {}
    with suppress(UserError):
        name = config.train.init_from
        return {"initial weights": name and weights_digest(hub.model_folder(name))}
    return {}
