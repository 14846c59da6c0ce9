"""`bench inference`: the paper's table of prefill, decode and memory, with random weights."""

import ctypes
import functools
import logging
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache, LlamaForCausalLM

from pretrain.bench.llama import llama_config
from pretrain.bench.timing import machine, summary
from pretrain.config.load import with_overrides
from pretrain.config.schema import RunConfig
from pretrain.inference.configuration_memory_attention import MemoryAttentionConfig
from pretrain.inference.modeling_memory_attention import MemoryAttentionForCausalLM
from pretrain.inference.recall import RecallCache
from pretrain.model.decoder import meta_model
from pretrain.model.keys import config_keys
from pretrain.model.roles import declared_weights
from pretrain.parallel.device import Device

log = logging.getLogger(__name__)


def build_models(config: RunConfig, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The three MA models share their tensors, so that no weight is initialised twice."""
    standard, memory = (
        with_overrides(config, [f"model.attention={kind}"]).model.architecture for kind in ("standard", "memory")
    )
    settings = MemoryAttentionConfig(**config_keys(memory), folded=True)
    with torch.device("meta"):
        models = {
            "Llama": LlamaForCausalLM(llama_config(standard, config.data.seq_len)),
            "Standard": MemoryAttentionForCausalLM(MemoryAttentionConfig(**config_keys(standard))),
            "MA": MemoryAttentionForCausalLM(settings),
            "MA-Offload": MemoryAttentionForCausalLM(settings, tables="host"),
            "MA-Recall": MemoryAttentionForCausalLM(settings, recall=True),
        }
    weights: dict[str, torch.Tensor] = {}
    for model in models.values():
        for name, blank in model.state_dict().items():
            if name not in weights:
                weights[name] = torch.empty(blank.shape, device=device, dtype=dtype).normal_(blank.dim() == 1, 0.02)
        model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
        model.eval()
    llama = models["Llama"].model
    llama.rotary_emb = type(llama.rotary_emb)(llama.config).to(device)
    tables = [name for name, _, role in declared_weights(meta_model(memory)) if role.is_table]
    models["MA-Offload"].host_tables.tensors = {name: weights[name].cpu() for name in tables}
    return models


def filled_cache(model: Any, batch: int, tokens: int) -> Any:
    """Fills the cache with random values. A decode step costs the same as on real history, and no prefill is needed."""
    config, options = model.config, {"device": model.device, "dtype": model.dtype}
    recall = getattr(model, "recall", False)
    cache = RecallCache(config) if recall else DynamicCache(config=config)
    keys = torch.randn(batch, config.num_key_value_heads, tokens, config.head_dim, **options)
    for layer in range(config.num_hidden_layers):
        cache.update(keys, keys[..., :0] if recall else keys, layer)
    if recall:
        cache.append_tokens(_random_ids(model, batch, tokens), torch.arange(tokens, device=model.device)[None])
    return cache


def cache_bytes(cache: Any) -> int:
    return sum(part.untyped_storage().nbytes() for layer in cache.layers for part in (layer.keys, layer.values))


def _random_ids(model: Any, batch: int, tokens: int) -> torch.Tensor:
    """Uniform, which touches more rows than text does."""
    return torch.randint(model.config.vocab_size, (batch, tokens), device=model.device)


@torch.inference_mode()
def bench_inference(
    config: RunConfig, dtype: str | None, batches: Sequence[int], contexts: Sequence[int], rounds: int, prefills: int
) -> dict[str, Any]:
    device = Device(0)
    kind = torch.bfloat16 if (dtype == "bf16" if dtype else device.is_cuda) else torch.float32
    device.prepare_for(kind)
    models = build_models(config, device.torch, kind)
    points = []
    for batch in batches:
        for context in contexts:
            log.info("Batch %d, context %d", batch, context)
            points.append(
                {"batch": batch, "context": context, "lines": _point(models, device, batch, context, rounds, prefills)}
            )
    shape = config.model.model_dump()
    return {"format_version": 1, "machine": machine(device.name), "dtype": str(kind), "model": shape, "points": points}


def _point(
    models: dict[str, Any], device: Device, batch: int, context: int, rounds: int, prefills: int
) -> dict[str, Any]:
    def timed(model: Any, tokens: int, cache: Any) -> float:
        ids = _random_ids(model, batch, tokens)
        device.synchronize()
        start = time.perf_counter()
        model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        device.synchronize()
        return time.perf_counter() - start

    def decode_steps(model: Any, steps: int) -> list[float]:
        cache = filled_cache(model, batch, context)
        return [timed(model, 1, cache) for _ in range(steps)]

    lines = {}
    for name, model in models.items():
        weights = sum(weight.nbytes for weight in model.parameters())
        host = getattr(model, "host_tables", None)
        lines[name] = {
            "device_weight_bytes": weights,
            "host_weight_bytes": sum(table.nbytes for table in host.tensors.values()) if host else 0,
            "cache_bytes": cache_bytes(filled_cache(model, batch, context)),
            "peak_decode_bytes": weights + _extra_memory(device, functools.partial(decode_steps, model, 2)),
        }
        timed(model, context if device.is_cuda else min(context, 64), None)
    prefill, decode = ({name: list[float]() for name in models} for _ in range(2))
    for turn in range(max(rounds, prefills)):
        for name, model in models.items():
            prefill[name] += [timed(model, context, None)] if turn < prefills else []
            # The first steps after a cache is filled pay for the allocator's growth.
            decode[name] += decode_steps(model, 6)[2:] if turn < rounds else []
    return {
        name: line | {"prefill": summary(prefill[name]) if prefills else None, "decode": summary(decode[name])}
        for name, line in lines.items()
    }


def _extra_memory(device: Device, work: Callable[[], Any]) -> int:
    """The most that `work` holds beyond what was held before."""
    if device.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the mark
    before = high_water()
    work()
    return high_water() - before
