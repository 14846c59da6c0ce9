"""`train.init_from`: a run's first weights from a model directory."""

import json
import shlex

from pretrain.checkpoint.model_code import require_same_model_code
from pretrain.config.schema import ROPE_KEYS, RunConfig
from pretrain.data import hub, tokenizer
from pretrain.data.run_data import RunData
from pretrain.errors import UserError
from pretrain.export.model_folder import ModelFolder
from pretrain.export.origin import recorded_model_code, verified_origin
from pretrain.train.graft import grafted_keys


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
    beyond, scaling = folder.settings_beyond_training, config.model.rope_scaling
    if scaling:  # the user has chosen anew
        beyond.pop("rope_parameters", None)
    for key, value in beyond.items():
        if key == "rope_parameters" and value["rope_type"] in ROPE_KEYS:
            raise UserError(
                "The model in train.init_from has rope_parameters that this config lacks. To match them, add: --set "
                + shlex.quote(f"model.rope_scaling={json.dumps(value)}")
            )
        raise UserError(
            f"The model in train.init_from has {key} {value}, which training cannot apply. To go on without it, remove "
            "it from the config.json of a copy of the model."
        )
    ours = vars(config.model.architecture)
    differing = {key: value for key, value in vars(folder.arch).items() if ours[key] != value}
    for key in grafted_keys(folder.arch, config.model.architecture) if config.train.graft else ():
        differing.pop(key, None)
    if scaling and scaling.rope_theta:
        differing.pop("rope_theta", None)
    if folder.arch.tie_embeddings:  # an untied run starts with two copies of the matrix
        differing.pop("tie_embeddings", None)
    if differing and config.model.head_dim is None:  # then it changes with the hidden size and the heads
        differing["head_dim"] = folder.arch.head_dim
        if folder.arch.query_size == folder.arch.hidden_size:
            del differing["head_dim"]
    if differing:
        spelt = {key: json.dumps(value, separators=(",", ":")).strip('"') for key, value in differing.items()}
        settings = " ".join(f"--set model.{key}={value}" for key, value in spelt.items())
        has_more = len(config.model.architecture.table_sets) > len(folder.arch.table_sets)
        graft = "To add tables to it, set train.graft. " * (has_more and not config.train.graft)
        raise UserError(
            f"The model in train.init_from, {config.train.init_from}, has a different architecture from this config. "
            f"{graft}To match it, add: {settings}"
        )
    return folder
