"""What a run with this config would be made from today."""

from contextlib import suppress
from typing import Any

from pretrain.checkpoint.model_code import model_code
from pretrain.config.schema import RunConfig
from pretrain.data import hub
from pretrain.errors import UserError
from pretrain.export.model_folder import tensor_files
from pretrain.provenance import MODEL_CODE, files_digest


def model_origin(config: RunConfig) -> dict[str, Any]:
    """The data's part is `RunData.origin`. The initial weights are unknown if they are no longer there."""
    origin: dict[str, Any] = {MODEL_CODE: model_code(config.model.architecture)}
    with suppress(UserError):
        name = config.train.init_from
        origin["initial weights"] = name and files_digest(sorted(set(tensor_files(hub.model_folder(name)).values())))
    return origin
