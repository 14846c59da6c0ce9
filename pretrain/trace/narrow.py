"""A config whose step makes the same calls as another's, on tensors of a few values."""

import math
from typing import Any

from pretrain.config.layout import Layout
from pretrain.config.load import with_changes
from pretrain.config.schema import RunConfig

WIDTH = 8


def narrowed(config: RunConfig, layout: Layout) -> RunConfig:
    arch, rows = config.model.architecture, WIDTH * layout.ranks
    model: dict[str, Any] = {
        "hidden_size": WIDTH * layout.tensor,
        "intermediate_size": WIDTH * layout.tensor,
        "num_heads": layout.tensor,
        "num_kv_heads": min(arch.num_kv_heads, layout.tensor),
        "head_dim": WIDTH,
        "vocab_size": rows,
        "rope_scaling": None,
        "window": arch.reach + 2 if (arch.window or math.inf) < config.data.seq_len else None,
    }
    if arch.ngram_orders:
        model["ngram_rows"] = rows
    if arch.engram_layers:
        model |= {"engram_rows": rows, "engram_head_dim": WIDTH}
    if arch.per_layer_size:
        model["per_layer_size"] = WIDTH
    if arch.attention == "latent":
        model |= {"latent_size": WIDTH, "latent_rope_size": WIDTH}
    loss_chunks = math.ceil(layout.micro_batch_size * config.data.seq_len / config.train.loss_chunk_tokens)
    chunk_tokens = layout.tensor * (1 + (model["window"] or 0))
    train = {
        "loss_chunk_tokens": chunk_tokens,
        "micro_batch_size": 1,
        "global_batch_size": layout.accumulation * layout.data,
    }
    return with_changes(config, {"model": model, "train": train, "data.seq_len": loss_chunks * chunk_tokens})
