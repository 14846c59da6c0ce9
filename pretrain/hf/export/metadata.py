"""An export's config.json and generation config."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

import pretrain
from pretrain.checkpoint.model_code import model_origin
from pretrain.common.files import write_json
from pretrain.data.tokenizer import Encoder
from pretrain.hf.export.model_card import model_card
from pretrain.hf.export.remote_code import AUTO_MAP
from pretrain.hf.export.sources import Source
from pretrain.hf.folder.companions import settings_in, stop_tokens
from pretrain.hf.folder.origin import MODEL_CODE_KEYS
from pretrain.hf.folder.plugins import PLUGINS_KEY
from pretrain.hf.model.keys import EXPORT_FORMAT_VERSION, MODEL_TYPE, config_keys
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.part import Cache

REQUIREMENTS = "torch>=2.11,<2.14 transformers>=5.19,<5.28"


class Storage(NamedTuple):
    """How an export holds its tensors."""

    dtype: torch.dtype
    folded: bool
    table_bits: int | None = None


def write(folder: Path, source: Source, encoder: Encoder, storage: Storage) -> None:
    llama, earlier = source.arch.is_llama, settings_in(source.companions, "config.json")
    shared: dict[str, Any] = {
        "format_version": EXPORT_FORMAT_VERSION,
        "pretrain_version": pretrain.__version__,
        "requirements": REQUIREMENTS,
        "training_state": source.training,
        "dtype": str(storage.dtype).removeprefix("torch."),
        "max_position_embeddings": source.context,
        "tie_word_embeddings": source.arch.tie_embeddings,
        "tokenizer_size": encoder.vocab_size,
        "bos_token_id": encoder.bos_id,
        "eos_token_id": stop_tokens(earlier.get("eos_token_id"), encoder.eos_id),
    }
    if isinstance(earlier.get("pad_token_id"), int) and earlier["pad_token_id"] < source.arch.vocab_size:
        shared["pad_token_id"] = earlier["pad_token_id"]
    config = (_llama_keys(source.arch) if llama else _own_keys(source.arch, storage)) | source.settings | shared
    if source.arch.why_not_cache(Cache.KV):
        config["use_cache"] = False
    if source.needed_plugins:
        config[PLUGINS_KEY] = [plugin.name for plugin in source.needed_plugins]
    if llama and "rope_parameters" in source.settings:  # other tools read only this name
        config["rope_scaling"] = config["rope_parameters"]
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", _generation_config(source, encoder, config))
    (folder / "README.md").write_text(model_card(source.arch, config), encoding="utf-8")


def _own_keys(arch: Architecture, storage: Storage) -> dict[str, Any]:
    names = {"model_type": MODEL_TYPE, "architectures": ["MemoryAttentionForCausalLM"], "auto_map": AUTO_MAP}
    tables = {"folded": storage.folded, "table_bits": storage.table_bits}
    code = {MODEL_CODE_KEYS[entry]: outputs for entry, outputs in model_origin(arch).items()}
    return names | config_keys(arch) | tables | code


def _llama_keys(arch: Architecture) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": arch.hidden_size,
        "intermediate_size": arch.intermediate_size,
        "num_hidden_layers": arch.num_layers,
        "num_attention_heads": arch.num_heads,
        "num_key_value_heads": arch.num_kv_heads,
        "head_dim": arch.head_dim,
        "vocab_size": arch.vocab_size,
        "rms_norm_eps": arch.norm_eps,
        "hidden_act": "silu",
        # The first is what tools other than transformers 5 read.
        "rope_theta": arch.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": arch.rope_theta},
    }


def _generation_config(source: Source, encoder: Encoder, config: dict[str, Any]) -> dict[str, Any]:
    special = {"bos_token_id": encoder.bos_id, "pad_token_id": config.get("pad_token_id", encoder.eos_id)}
    settings: dict[str, Any] = special | settings_in(source.companions, "generation_config.json")
    settings["eos_token_id"] = stop_tokens(settings.get("eos_token_id", config["eos_token_id"]), encoder.eos_id)
    if config.get("use_cache") is False:
        settings["use_cache"] = False
    # The earlier model's spare IDs may have been given tokens since.
    known = settings_in(source.companions, "config.json").get("tokenizer_size") or encoder.vocab_size
    suppressed = [id_ for id_ in settings.pop("suppress_tokens", None) or () if id_ < known]
    suppressed += range(encoder.vocab_size, source.arch.vocab_size)
    return settings | ({"suppress_tokens": suppressed} if suppressed else {})
