"""An export's README.md: what the model is, how it was trained and on what, and how to run it."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import pretrain
from pretrain.checkpoint.store import CheckpointMetadata
from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.config.effects import training_settings
from pretrain.config.schema import RunConfig
from pretrain.data.hub import is_hub_name
from pretrain.data.manifest import read_manifest
from pretrain.data.phases import origin_in_phase
from pretrain.hf.folder.plugins import listed_files
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.counts import active_parameters, count_parameters
from pretrain.model.spec.part import Cache
from pretrain.model.spec.tables import ENGRAM, MEMORY, NGRAMS, PER_LAYER

MAX_FILES_LISTED = 10
TABLE_KINDS = {
    MEMORY: "per-layer token tables ([Memory Attention](https://arxiv.org/abs/2609.28399))",
    NGRAMS: "hashed n-gram tables",
    ENGRAM: "[Engram](https://arxiv.org/abs/2601.07372) tables",
    PER_LAYER: "per-layer embeddings",
}


def recipe_of(config: RunConfig) -> dict[str, Any]:
    """The settings in force when the checkpoint was saved."""
    settings = {key: value for key, value in training_settings(config).items() if not key.startswith("model.")}
    settings["train.init_from"] = config.train.init_from and _public_name(config.train.init_from)
    if not config.model.architecture.has_tables:
        del settings["optimizer.table_optimizer"]
    settings.pop("data.phases")  # the data's part of the card has them
    return {key: value for key, value in settings.items() if value not in (None, [])}


def phases_of(saved: CheckpointMetadata) -> list[dict[str, Any]]:
    """Those that the checkpoint has been trained on."""
    config, tokens, phases = saved.config, saved.train_state.tokens, []
    starts = [config.pace.tokens_after(config.pace.steps_until(start)) for start in config.pace.starts]
    for number, phase in list(config.by_phase.items())[: saved.place.phase]:
        end = starts[number] if number < saved.place.phase else tokens
        if end > starts[number - 1]:
            sizes = {"seq_len": phase.data.seq_len, "global_batch_size": phase.train.global_batch_size}
            data = data_of(phase, origin_in_phase(saved.origin, number)["data fingerprint"])
            phases.append({"phase": number, "from_tokens": starts[number - 1], "to_tokens": end, **sizes, "data": data})
    return phases


def data_of(config: RunConfig, fingerprint: str) -> dict[str, Any]:
    data = config.data
    described: dict[str, Any] = {
        "prepared": [{"name": Path(share.path).name, "weight": share.weight} for share in data.shares],
        "sources": [_public_name(source) for source in data.source[:MAX_FILES_LISTED]],
        "subset": data.subset,
        "revision": data.revision,
        "fingerprint": fingerprint,
    }
    with suppress(UserError, OSError):  # the data may be gone, and a blend has no single manifest
        if data.path and (manifest := read_manifest(user_path(data.path)))["fingerprint"] == fingerprint:
            files = manifest["settings"]["files"]
            described |= {"files": len(files), "first_files": [Path(file).name for file in files[:MAX_FILES_LISTED]]}
            described |= {key: manifest["train"][key] for key in ("documents", "tokens")}
    return {key: value for key, value in described.items() if value}


def _public_name(name: str) -> str:
    """A card is for sharing, so it leaves out the directories of the cluster."""
    return name if is_hub_name(name) and not user_path(name).exists() else Path(name).name


def model_card(arch: Architecture, config: dict[str, Any]) -> str:
    """`config` is the export's config.json."""
    count, tokens = count_parameters(arch), config["training_state"].get("tokens")
    trained = f" after {tokens:,} tokens of pretraining" if tokens else ""
    has_conversations = (config.get("training_data") or {}).get("conversations")
    tuning = (
        "Its data has conversations, but it has had no"
        if has_conversations
        else "Pretraining includes no instruction or"
    )
    trust = ", trust_remote_code=True" if "auto_map" in config else ""
    return f"""---
library_name: transformers
pipeline_tag: text-generation
---

# {arch.attention.capitalize()} attention language model

A model of {count.total:,} parameters in {config["dtype"]}{trained}: {arch.num_layers} layers, hidden size \
{arch.hidden_size}, context {config["max_position_embeddings"]}. {tuning} safety tuning.
{_layers(arch)}{_tables(arch, config) if arch.has_tables else ""}{_unused_ids(config)}{_plugins(config)}
## Running it

In this directory, with `{config["requirements"]}`:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("."{trust})
tokenizer = AutoTokenizer.from_pretrained("."{trust})
print(tokenizer.decode(model.generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=30)[0]))
```

## Recipe

{_block(config.get("recipe"))}

## Data

{_block(config.get("training_data"))}

Written by pretrain {pretrain.__version__}.
"""


def _layers(arch: Architecture) -> str:
    text = ""
    if arch.layer_types:
        kinds = (f"{count} with {kind.replace('_', ' ')}" for kind, count in Counter(arch.layer_types).items())
        text += f"\nIts layers are {' and '.join(kinds)}.\n"
    if arch.expert_layers:
        text += (
            f"\nA token takes {arch.experts_per_token} of {arch.num_experts} experts, and so "
            f"{active_parameters(arch):,} of the parameters outside any tables.\n"
        )
    return text


def _tables(arch: Architecture, config: dict[str, Any]) -> str:
    kinds = " and ".join(dict.fromkeys(TABLE_KINDS[tables.kind] for tables in arch.table_sets))
    form = "with their norm folded in where it can be" if config["folded"] else "unfolded"
    bits = f", in {config['table_bits']} bits" if config.get("table_bits") else ""
    recall = "" if arch.why_not_cache(Cache.RECALL) else ", and `recall=True` for a\ncache that holds no values"
    location, has_recall = config.get("table_location", "device"), config.get("cache_kind") == "recall"
    stored = (
        f'Its defaults are `tables="{location}", recall={has_recall}`.\n' if location != "device" or has_recall else ""
    )
    return (
        f"\n{count_parameters(arch).tables:,} of the parameters are {kinds}, stored {form}{bits}.\n"
        f'`from_pretrained` takes `tables="host"` or `"mapped"` to keep them off the GPU{recall}.\n{stored}'
    )


def _plugins(config: dict[str, Any]) -> str:
    files = ", ".join(f"`{file}`" for file in listed_files(config).values())
    return (
        f"\nIt needs code of its authors' own, which runs only with `trust_remote_code=True`: {files}.\n"
        if files
        else ""
    )


def _unused_ids(config: dict[str, Any]) -> str:
    if config["tokenizer_size"] == config["vocab_size"]:
        return ""
    return (
        f"\nThe tokenizer has no IDs from {config['tokenizer_size']:,} on, so `suppress_tokens` in the generation "
        "config keeps them from being drawn.\nIf you add tokens, check that their IDs are no longer listed there.\n"
    )


def _block(settings: dict[str, Any] | None) -> str:
    """JSON escapes line breaks, so no name can end the block and become markup."""
    if not settings:
        return "The model that this was converted from does not record it."
    return f"```json\n{json.dumps(settings, indent=2, ensure_ascii=False)}\n```"
