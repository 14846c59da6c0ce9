"""A config whose step makes the same calls as another's, on tensors of a few values."""

import math
from typing import Any

from pretrain.config.fp8 import ALIGNMENT
from pretrain.config.layout import Layout, micro_batch_tokens
from pretrain.config.load import with_changes
from pretrain.config.schema import RunConfig

# The least that FP8 takes.
WIDTH = 16
UNREACHED_WINDOW = 2**30


def narrowed(config: RunConfig, layout: Layout) -> RunConfig:
    arch, rows, heads = config.model.architecture, WIDTH * layout.ranks, layout.tensor * layout.context
    window = arch.reach + 2 if (arch.window or math.inf) < config.data.seq_len else None
    model: dict[str, Any] = {
        "hidden_size": WIDTH * layout.tensor,
        "intermediate_size": WIDTH * layout.tensor,
        "num_heads": heads,
        "num_kv_heads": min(arch.num_kv_heads, heads),
        "head_dim": WIDTH,
        "vocab_size": rows,
        "rope_scaling": None,
        "window": window or (arch.window and UNREACHED_WINDOW),
    }
    if arch.ngram_orders:
        model["ngram_rows"] = rows
    if arch.engram_layers:
        model |= {"engram_rows": rows, "engram_head_dim": WIDTH}
    if arch.per_layer_size:
        model["per_layer_size"] = WIDTH
    if arch.attention == "latent":
        model |= {"latent_size": WIDTH, "latent_rope_size": WIDTH}
    if arch.state_layers:
        key_heads = model["num_kv_heads"] if arch.ngram_shared else heads
        model |= {"linear_key_heads": key_heads, "linear_value_heads": key_heads, "linear_head_dim": WIDTH}
    if arch.num_experts:
        model |= {"num_experts": 2 * layout.expert_ranks, "experts_per_token": 2, "expert_size": WIDTH * layout.tensor}
    loss_chunks = math.ceil(micro_batch_tokens(config, layout) / config.train.loss_chunk_tokens)
    chunk_tokens = layout.tensor * (1 + (window or arch.reach * (layout.context > 1)))
    if config.train.precision == "fp8":
        chunk_tokens *= ALIGNMENT
    train = {
        "loss_chunk_tokens": chunk_tokens,
        "micro_batch_size": 1,
        "global_batch_size": layout.accumulation * layout.batch_shares,
    }
    return with_changes(
        config, {"model": model, "train": train, "data.seq_len": loss_chunks * chunk_tokens * layout.context}
    )
