"""An export's config.json, generation config and model card."""

from pathlib import Path
from typing import Any

import torch

import pretrain
from pretrain.analysis.counts import count_parameters
from pretrain.checkpoint.model_code import model_code
from pretrain.data.tokenizer import Encoder
from pretrain.export.origin import MODEL_CODE_KEY
from pretrain.export.remote_code import AUTO_MAP
from pretrain.export.sources import Source
from pretrain.files import write_json
from pretrain.model.architecture import Architecture
from pretrain.model.keys import EXPORT_FORMAT_VERSION, MODEL_TYPE, config_keys

REQUIREMENTS = "torch>=2.11,<2.14 transformers>=5.27,<5.28"


def is_llama(arch: Architecture) -> bool:
    # LlamaConfig refuses a hidden size that the heads do not divide, even with a head_dim of its own.
    unlike = arch.has_tables or arch.qk_norm or arch.gate or arch.window or arch.hidden_size % arch.num_heads
    return not unlike and arch.residual == "sum"


def write(folder: Path, source: Source, encoder: Encoder, folded: bool, dtype: torch.dtype) -> None:
    special = {"bos_token_id": encoder.bos_id, "eos_token_id": encoder.eos_id}
    shared = {
        "format_version": EXPORT_FORMAT_VERSION,
        "pretrain_version": pretrain.__version__,
        "requirements": REQUIREMENTS,
        "training_state": source.training,
        "dtype": str(dtype).removeprefix("torch."),
        "max_position_embeddings": source.context,
        "tie_word_embeddings": source.arch.tie_embeddings,
    }
    shape = _llama_keys(source.arch) if is_llama(source.arch) else _own_keys(source.arch, folded)
    write_json(folder / "config.json", shape | shared | special)
    write_json(folder / "generation_config.json", special | {"pad_token_id": encoder.eos_id})
    (folder / "README.md").write_text(_card(source, folded, shared["dtype"]), encoding="utf-8")


def _own_keys(arch: Architecture, folded: bool) -> dict[str, Any]:
    names = {"model_type": MODEL_TYPE, "architectures": ["MemoryAttentionForCausalLM"], "auto_map": AUTO_MAP}
    return names | config_keys(arch) | {"folded": folded, MODEL_CODE_KEY: model_code(arch)}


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


def _card(source: Source, folded: bool, dtype: object) -> str:
    arch, count = source.arch, count_parameters(source.arch)
    trained = f" after {source.training['tokens']:,} tokens of training" if "tokens" in source.training else ""
    trust = "" if is_llama(arch) else ", trust_remote_code=True"
    tables = (
        f"\n{count.tables:,} of the parameters are per-layer token tables ([Memory Attention]"
        f"(https://arxiv.org/abs/2609.28399)), stored {'with their norm folded in' if folded else 'unfolded'}.\n"
        '`from_pretrained` takes `tables="host"` or `"mapped"` to keep them off the GPU, and `recall=True` for a\n'
        "cache that holds no values.\n"
    )
    return f"""---
library_name: transformers
pipeline_tag: text-generation
---

# {arch.attention.capitalize()} attention language model

A base model of {count.total:,} parameters in {dtype}{trained}: {arch.num_layers} layers, hidden size \
{arch.hidden_size}, context {source.context}. It has had no instruction or safety tuning.
{tables * arch.has_tables}
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(FOLDER{trust})
tokenizer = AutoTokenizer.from_pretrained(FOLDER{trust})
print(tokenizer.decode(model.generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=30)[0]))
```

Supported versions: `{REQUIREMENTS}`. Written by pretrain {pretrain.__version__}.
"""
