"""Small configs, data and weights that many tests share."""

import json

import numpy as np
import torch

from pretrain.checkpoint.slices import TensorSlice
from pretrain.common.files import bundled
from pretrain.config.load import _merge, _parse_override, validate
from pretrain.data.indexed import ShardWriter
from pretrain.model.decoder import meta_model, tensor_shapes
from pretrain.model.weights import declared_weights
from pretrain.train.start.initialization import initialize, initialize_as_built

# A vocabulary that no tensor size divides, and a batch that neither two nor three data ranks divide.
SETTINGS = {
    "run_dir": "unused",
    "seed": 3,
    "model": {
        "attention": "memory",
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "num_kv_heads": 2,
        "intermediate_size": 44,
        "vocab_size": 301,
    },
    "data": {"path": "unused", "seq_len": 16},
    "train": {"steps": 6, "global_batch_size": 7, "micro_batch_size": 2, "precision": "fp32", "compile": False},
    "optimizer": {"lr": 1e-2, "warmup_steps": 2, "eps": 1e-4, "clip": 0.5},
    "validation": {"every_steps": 3, "tokens": 160},
    "wandb": {"mode": "disabled"},
}

NGRAMS = ["model.ngram_orders=[2,3]", "model.ngram_rows=53"]
ENGRAM = ["model.engram_layers=[0,1]", "model.engram_heads=2", "model.engram_head_dim=6", "model.engram_rows=29"]
EXPERTS = ["model.num_experts=4", "model.experts_per_token=2", "model.expert_size=8"]
DEEPSEEK_EXPERTS = [
    *EXPERTS,
    "model.router=sigmoid",
    "model.router_scale=2.5",
    "model.balance=bias",
    "model.shared_experts=1",
]
HYBRID_LAYERS = ["model.layer_types=[linear_attention,full_attention]"]
LOCAL_GLOBAL = ["model.layer_types=[sliding_attention,full_attention]", "model.window=5", "model.sliding_rope_theta=50"]
ALL_LAYER_TYPES = [
    "model.num_layers=3",
    *LOCAL_GLOBAL,
    "model.layer_types=[sliding_attention,linear_attention,full_attention]",
]
# Every ablation of the paper, the related designs, and the options of the plain model.
VARIANTS = {
    "ma": [],
    "mha": ["model.num_kv_heads=4"],
    "one_kv_head": ["model.num_kv_heads=1"],
    "gate_qk_norm_window": ["model.gate=true", "model.qk_norm=true", "model.window=5"],
    "standard": ["model.attention=standard"],
    "standard_gate_qk_norm_window": [
        "model.attention=standard",
        "model.gate=true",
        "model.qk_norm=true",
        "model.window=5",
    ],
    "wide_heads_tied": ["model.head_dim=12", "model.tie_embeddings=true", "model.gate=true"],
    "standard_narrow_heads_tied": ["model.attention=standard", "model.head_dim=6", "model.tie_embeddings=true"],
    "attnres_blocks": ["model.residual=attnres", "model.attnres_block_size=3"],
    "ngrams": NGRAMS,
    "ngrams_shared_key_gate_window": [*NGRAMS, "model.ngram_shared=true", "model.memory_gate=key", "model.window=5"],
    "ngrams_in_one_layer_hidden_gate": [
        *NGRAMS,
        "model.ngram_layers=[1]",
        "model.memory_gate=hidden",
        "model.gate=true",
    ],
    "engram": ["model.attention=standard", *ENGRAM],
    "per_layer": ["model.attention=standard", "model.per_layer_size=10"],
    "latent": ["model.attention=latent", "model.num_kv_heads=null", "model.latent_size=12", "model.latent_rope_size=4"],
    "every_table": [*NGRAMS, *ENGRAM, "model.ngram_layers=[0]", "model.per_layer_size=10"],
    "local_global": LOCAL_GLOBAL,
    "hybrid": HYBRID_LAYERS,
    "standard_hybrid_experts": ["model.attention=standard", *HYBRID_LAYERS, *DEEPSEEK_EXPERTS, "model.dense_layers=1"],
    "experts": EXPERTS,
    "every_layer_type_ngrams_engram": [
        *ALL_LAYER_TYPES,
        *NGRAMS,
        *ENGRAM,
        *("model.window=10", "model.linear_head_dim=6", "model.memory_gate=key", "model.engram_layers=[1]"),
    ],
} | {
    path.stem: [
        f"model.{key}={json.dumps([1] if key == 'memory_layers' else value)}"
        for key, value in json.loads(path.read_text())["model"].items()
    ]
    for path in sorted((bundled("configs") / "ablations").glob("*.json"))
}
# These export as transformers' own Llama.
LLAMAS = ("standard", "standard_narrow_heads_tied")


def small_settings(*overrides):
    settings = SETTINGS
    for override in overrides:
        settings = _merge(settings, _parse_override(override))
    return settings


def small_config(*overrides):
    return validate(small_settings(*overrides), "the test's config")


def write_megatron(prefix, documents, dtype=np.uint16):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    writer = ShardWriter(prefix, prefix.parent, np.dtype(dtype))
    writer.add(np.concatenate(documents).astype(dtype), np.array([len(document) for document in documents]))
    writer.publish()


def write_random_corpus(folder, vocab_size=301, documents=600, seed=0, shuffled=True):
    """Zipf-like IDs, so that a batch repeats some and leaves others out."""
    rng = np.random.default_rng(seed)
    chances = 1 / np.arange(1, vocab_size + 1)
    ids = rng.permutation(vocab_size) if shuffled else np.arange(vocab_size)
    for split, count in (("train", documents), ("validation", 30)):
        texts = [rng.choice(ids, rng.integers(3, 30), p=chances / chances.sum()) for _ in range(count)]
        write_megatron(folder / split / "random", texts)
    return folder


def roles(arch):
    return {name: role for name, _, role in declared_weights(meta_model(arch))}


def seeded_weights(arch, seed):
    weights = {name: torch.empty(shape) for name, shape in tensor_shapes(arch).items()}
    for (name, values), role in zip(weights.items(), roles(arch).values(), strict=True):
        whole = TensorSlice(f"weights/{name}", tuple(values.shape), (0,) * values.dim(), values)
        if role.starts_as_built:
            initialize_as_built(whole, arch, seed)
        else:
            initialize(whole, role, seed)
    return weights


def random_weights(arch, dtype=torch.float64, seed=0):
    """Large enough that attention is far from uniform, with vectors that have left their initial values."""
    generator, role_of = torch.Generator().manual_seed(seed), roles(arch)
    return {
        name: (role_of[name].initial_value or 0)
        + 0.25 * torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
        for name, shape in tensor_shapes(arch).items()
    }
