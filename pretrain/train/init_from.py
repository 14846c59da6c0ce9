"""`train.init_from`: a run's first weights from a model directory."""

import json

from pretrain.config.schema import RunConfig
from pretrain.data import hub
from pretrain.errors import UserError
from pretrain.export.model_folder import ModelFolder


def initial_model(config: RunConfig) -> ModelFolder | None:
    if config.train.init_from is None:
        return None
    folder = ModelFolder(hub.model_folder(config.train.init_from))
    if folder.folded:
        raise UserError(
            f"{folder.path} is folded, but training needs the tables and their norm separately. Export with --unfolded."
        )
    ours = vars(config.model.architecture)
    differing = {key: value for key, value in vars(folder.arch).items() if ours[key] != value}
    if folder.arch.tie_embeddings:  # an untied run starts with two copies of the matrix
        differing.pop("tie_embeddings", None)
    if differing and config.model.head_dim is None:  # then it changes with the hidden size and the heads
        differing["head_dim"] = folder.arch.head_dim
        if folder.arch.query_size == folder.arch.hidden_size:
            del differing["head_dim"]
    if differing:
        spelt = {key: json.dumps(value, separators=(",", ":")).strip('"') for key, value in differing.items()}
        settings = " ".join(f"--set model.{key}={value}" for key, value in spelt.items())
        raise UserError(
            f"The model in train.init_from, {config.train.init_from}, has a different architecture from this config. "
            f"To match it, add: {settings}"
        )
    return folder
