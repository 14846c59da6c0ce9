"""`train.init_from`: a run's first weights from a model directory."""

import dataclasses
import json
import shlex
from typing import Any

from pretrain.checkpoint.model_code import require_same_model_code
from pretrain.common.errors import UserError
from pretrain.config.model_section import ROPE_KEYS, TABLE_OPTIONS
from pretrain.config.schema import RunConfig
from pretrain.data import hub, tokenizer
from pretrain.data.run_data import RunData
from pretrain.hf.folder.origin import recorded_model_code, verified_origin
from pretrain.hf.folder.reader import ModelFolder
from pretrain.model.spec.architecture import Architecture
from pretrain.train.start.graft import why_not_grafted


def check_initial_model(config: RunConfig, run_data: RunData) -> None:
    """One rank does this, since it reads all of the model's files."""
    if (folder := initial_model(config)) is None:
        return
    verified_origin(folder.path)
    require_same_model_code(recorded_model_code(folder.settings), folder.arch, folder.path)
    if run_data.tokenizer_folder and (folder.path / tokenizer.DEFINITION).is_file():
        both = (tokenizer.read_files(path) for path in (folder.path, run_data.tokenizer_folder))
        if clash := tokenizer.disagreement(*both):
            raise UserError(
                f"The model in train.init_from has another tokenizer than the data: {clash}. Prepare the data in a new "
                f"directory with --tokenizer {shlex.quote(str(folder.path))}. To train it on another tokenizer "
                f"deliberately, start from a copy of the model without its {tokenizer.DEFINITION}."
            )


def initial_model(config: RunConfig) -> ModelFolder | None:
    if config.train.init_from is None:
        return None
    folder = ModelFolder(hub.model_folder(config.train.init_from), config.plugin_parts)
    if folder.folded:
        raise UserError(
            f"{folder.path} is folded, but training needs the tables and their norm separately. Export with --unfolded."
        )
    if folder.table_bits:
        raise UserError(f"{folder.path} has quantised tables, which cannot be trained. Export with --unfolded.")
    _require_trainable(folder.settings_beyond_training, config)
    trained, ours = folder.arch, config.model.architecture
    if config.model.rope_scaling and config.model.rope_scaling.rope_theta:
        trained = dataclasses.replace(trained, rope_theta=ours.rope_theta)
    if trained.tie_embeddings:  # an untied run starts with two copies of the matrix
        trained = dataclasses.replace(trained, tie_embeddings=ours.tie_embeddings)
    differing = {key: value for key, value in vars(trained).items() if vars(ours)[key] != value}
    if config.train.graft:
        # The message leaves out the keys that a graft is there to change. The parts decide whether it works.
        differing = {key: value for key, value in differing.items() if key not in TABLE_OPTIONS}
    if differing:
        raise UserError(_mismatch(differing, trained, config))
    if config.train.graft and (reason := why_not_grafted(trained, ours)):
        raise UserError(f"These tables cannot be grafted onto {config.train.init_from}, because {reason}.")
    return folder


def _require_trainable(beyond: dict[str, Any], config: RunConfig) -> None:
    for key, value in beyond.items():
        if key == "rope_parameters" and config.model.rope_scaling:  # the user has chosen anew
            continue
        if key == "rope_parameters" and value["rope_type"] in ROPE_KEYS:
            raise UserError(
                "The model in train.init_from has rope_parameters that this config lacks. To match them, add: --set "
                + shlex.quote(f"model.rope_scaling={json.dumps(value)}")
            )
        raise UserError(
            f"The model in train.init_from has {key} {value}, which training cannot apply. To go on without it, remove "
            "it from the config.json of a copy of the model."
        )


def _mismatch(differing: dict[str, Any], trained: Architecture, config: RunConfig) -> str:
    if config.model.head_dim is None:  # then it changes with the hidden size and the heads
        differing = differing | {"head_dim": trained.head_dim}
        if trained.num_heads * trained.head_dim == trained.hidden_size:
            del differing["head_dim"]
    spelt = {key: json.dumps(value, separators=(",", ":")).strip('"') for key, value in differing.items()}
    has_more = len(config.model.architecture.table_sets) > len(trained.table_sets)
    graft = "To add tables to it, set train.graft. " if has_more and not config.train.graft else ""
    return (
        f"The model in train.init_from, {config.train.init_from}, has a different architecture from this config. "
        f"{graft}To match it, add: " + " ".join(f"--set model.{key}={value}" for key, value in spelt.items())
    )
