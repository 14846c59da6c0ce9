"""Checkpoints and exports with lively weights, made without training."""

import functools
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pretrain.checkpoint import store
from pretrain.checkpoint.model_code import model_code
from pretrain.common.provenance import MODEL_CODE
from pretrain.config.plugin_files import read_plugins, write_copies
from pretrain.config.plugins import use_plugins_of
from pretrain.data.similar_tokens import token_classes
from pretrain.hf.export.writer import export
from pretrain.hf.folder.foreign import llama_name
from pretrain.model.token_classes import spelt
from tests.support.small import random_weights, small_config


def write_checkpoint(folder, config, weights, tokenizer):
    staging = store.staging_folder(folder, 1)
    state = {f"weights/{name}": values for name, values in weights.items()}
    torch.distributed.checkpoint.save(state, checkpoint_id=staging, no_dist=True)
    shutil.copytree(tokenizer, staging / "tokenizer")
    if config.model.merge_tokens:
        (staging / store.TOKEN_CLASSES).write_text(spelt(token_classes(tokenizer)))
    write_copies(staging, read_plugins(config.plugins))
    origin = {"data fingerprint": "none", MODEL_CODE: model_code(config.model.architecture)}
    return store.publish(staging, folder, store.CheckpointMetadata(store.TrainState(1, 112), config, origin), {})


def random_export(folder, prepared, *overrides, **options):
    """Returns the export, its architecture and its weights."""
    config = small_config("model.vocab_size=401", *overrides)
    use_plugins_of(config)
    weights = random_weights(config.model.architecture, torch.float32)
    checkpoint = write_checkpoint(folder / "run", config, weights, prepared / "tokenizer")
    export(str(checkpoint), folder / "export", **options)
    return folder / "export", config.model.architecture, {name: values.double() for name, values in weights.items()}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def padded_prompts(device="cpu"):
    ids = torch.randint(3, 400, (3, 9), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [7]])).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def generated(model, **options):
    options = {
        "max_new_tokens": 14,
        "min_new_tokens": 14,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    result = model.generate(**padded_prompts(model.device), **options)
    return result.sequences, torch.stack(result.logits)


def relative_error(found, wanted):
    return ((found - wanted).abs().max() / wanted.abs().max()).item()


class Exports:
    """Each is made once, so no test may change one."""

    def __init__(self, folders, prepared):
        self._folders, self._prepared, self._made = folders, prepared, {}

    def __call__(self, *overrides, **options):
        if (key := (*overrides, *options.items())) not in self._made:
            self._made[key] = random_export(self._folders.mktemp("export"), self._prepared, *overrides, **options)[0]
        return self._made[key]

    @functools.cached_property
    def twins(self):
        """A Llama, and a model of our class that computes the same."""
        llama = self("model.attention=standard")
        twin = shutil.copytree(self("model.value_source=projection"), self._folders.mktemp("twin") / "export")
        ours, theirs = (load_file(folder / "model.safetensors") for folder in (twin, llama))
        weights = {name: theirs.get(llama_name(name), 0 * values) for name, values in ours.items()}
        save_file(weights, twin / "model.safetensors", {"format": "pt"})
        return llama, twin
