"""`bench inference`: the paper's table of prefill, decode and memory, with random weights."""

import ctypes
import functools
import logging
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import sdpa_kernel
from transformers import DynamicCache, LlamaForCausalLM, StaticCache

from pretrain.bench.llama import llama_config
from pretrain.bench.llama_twin import require_llama_twin
from pretrain.bench.text import real_tokens
from pretrain.bench.timing import machine, summary
from pretrain.common.errors import UserError
from pretrain.config.load import with_overrides
from pretrain.config.schema import RunConfig
from pretrain.hf.model.configuration import MemoryAttentionConfig
from pretrain.hf.model.decoder_layer import CUDA_ATTENTION
from pretrain.hf.model.keys import config_keys
from pretrain.hf.model.modeling import MemoryAttentionForCausalLM
from pretrain.hf.model.recall import RecallCache
from pretrain.hf.model.recall_trial import VERDICTS
from pretrain.parallel.device import Device

log = logging.getLogger(__name__)


class Line(NamedTuple):
    """One line of the table, whose times are given relative to those of the line `against`."""

    against: str
    attention: str = "memory"
    tables: str = "device"
    recall: bool = False
    bits: int | None = None
    # A cache of fixed size, which is written in place. transformers' default one copies itself to grow.
    static: bool = False


LINES = {
    "Llama": Line("Llama", "llama"),
    "Standard": Line("Llama", "standard"),
    "MA": Line("Llama"),
    "MA-Offload": Line("MA", tables="host"),
    "MA-Recall": Line("MA", recall=True),
    "MA 8-bit": Line("MA", bits=8),
    "MA 4-bit": Line("MA", bits=4),
    "MA-Offload 4-bit": Line("MA", tables="host", bits=4),
    "MA-Recall 8-bit": Line("MA", recall=True, bits=8),
    "MA-Recall 4-bit": Line("MA", recall=True, bits=4),
    "Llama static": Line("Llama", "llama", static=True),
    "MA static": Line("Llama static", static=True),
    "MA-Recall static": Line("MA static", recall=True, static=True),
}
# Of each round's decode steps, the first ones pay for the allocator's growth and are not counted.
DECODE_STEPS, UNTIMED_STEPS = 6, 2


def build_models(config: RunConfig, names: Sequence[str], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The models share their tensors, so that no weight is initialised twice."""
    weights: dict[tuple[str, torch.Size], torch.Tensor] = {}

    def random_like(name: str, shape: torch.Size) -> torch.Tensor:
        if (name, shape) not in weights:
            blank = torch.empty(shape, device=device, dtype=torch.uint8 if name.endswith("codes") else dtype)
            weights[name, shape] = (
                blank.normal_(len(shape) == 1, 0.02) if blank.is_floating_point() else blank.random_()
            )
        return weights[name, shape]

    models = {}
    for name, line in ((name, LINES[name]) for name in names):
        model = models[name] = _empty_model(config, line).eval()
        model.load_state_dict(
            {key: random_like(key, blank.shape) for key, blank in model.state_dict().items()}, assign=True
        )
        if line.attention == "llama":
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
        elif line.tables == "host":
            resident = _empty_model(config, line._replace(tables="device")).model.state_dict()
            model.host_tables.tensors = {
                key: random_like(f"model.{key}", blank.shape).cpu()
                for key, blank in resident.items()
                if ".m_proj." in key
            }
    return models


def _empty_model(config: RunConfig, line: Line) -> Any:
    arch = with_overrides(config, [f"model.attention={line.attention.replace('llama', 'standard')}"]).model.architecture
    with torch.device("meta"):
        if line.attention == "llama":
            return LlamaForCausalLM(llama_config(arch, config.data.seq_len))
        settings = MemoryAttentionConfig(**config_keys(arch), folded=arch.has_tables, table_bits=line.bits)
        return MemoryAttentionForCausalLM(settings, tables=line.tables, recall=line.recall)


def filled_cache(model: Any, ids: torch.Tensor, static: bool = False) -> Any:
    """With random keys. A decode step costs the same as after a prefill of those IDs."""
    batch, tokens = ids.shape
    config, options = model.config, {"device": model.device, "dtype": model.dtype}
    recall, size = getattr(model, "recall", False), tokens + DECODE_STEPS if static else None
    cache = (
        RecallCache(config, size) if recall else StaticCache(config, size) if static else DynamicCache(config=config)
    )
    keys = torch.randn(batch, config.num_key_value_heads, tokens, config.head_dim, **options)
    for layer in range(config.num_hidden_layers):
        cache.update(keys, keys[..., :0] if recall else keys, layer)
    if recall:
        cache.append_tokens(ids[..., None], torch.arange(tokens, device=model.device)[None], config.window_size)
    return cache


def cache_bytes(cache: Any) -> int:
    return sum(part.untyped_storage().nbytes() for layer in cache.layers for part in (layer.keys, layer.values))


def _passages(text: torch.Tensor, batch: int, tokens: int) -> torch.Tensor:
    return text[(torch.randint(len(text), (batch, 1)) + torch.arange(tokens)).to(text.device) % len(text)]


def _with_their_baselines(names: Sequence[str]) -> list[str]:
    wanted = {*names, *(LINES[name].against for name in names)}
    return [name for name in LINES if name in wanted]


@torch.inference_mode()
def bench_inference(
    config: RunConfig,
    dtype: str | None,
    batches: Sequence[int],
    contexts: Sequence[int],
    rounds: int,
    prefills: int,
    names: Sequence[str] = tuple(LINES),
) -> dict[str, Any]:
    require_llama_twin(config.model.architecture)
    if unknown := [name for name in names if name not in LINES]:
        raise UserError(f"There is no line {unknown[0]!r}. Choose from: {', '.join(LINES)}.")
    device = Device(0)
    kind = torch.bfloat16 if (dtype == "bf16" if dtype else device.is_cuda) else torch.float32
    device.prepare_for(kind)
    models, (ids, source) = build_models(config, _with_their_baselines(names), device.torch, kind), real_tokens(config)
    text = torch.from_numpy(ids).to(device.torch)
    points = []
    for batch in batches:
        for context in contexts:
            log.info("Batch %d, context %d", batch, context)
            points.append(
                {
                    "batch": batch,
                    "context": context,
                    "lines": _point(models, text, device, batch, context, rounds, prefills),
                }
            )
    shape = config.model.model_dump()
    return {
        "format_version": 1,
        "machine": machine(device.name),
        "dtype": str(kind),
        "model": shape,
        "text": source,
        "recall_kernel": any(VERDICTS.values()),
        "points": points,
    }


def _point(
    models: dict[str, Any], text: torch.Tensor, device: Device, batch: int, context: int, rounds: int, prefills: int
) -> dict[str, Any]:
    def timed(model: Any, tokens: int, cache: Any) -> float:
        ids = _passages(text, batch, tokens)
        device.synchronize()
        start = time.perf_counter()
        with sdpa_kernel(CUDA_ATTENTION):  # our models avoid cuDNN's plans, so Llama must be spared them too
            model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        device.synchronize()
        return time.perf_counter() - start

    def decode_steps(name: str, history: int, steps: int) -> list[float]:
        cache = filled_cache(models[name], _passages(text, batch, history), LINES[name].static)
        return [timed(models[name], 1, cache) for _ in range(steps)]

    lines = {}
    for name, model in models.items():
        weights = sum(
            tensor.nbytes for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys
        )
        host = getattr(model, "host_tables", None)
        lines[name] = {
            "against": LINES[name].against if LINES[name].against in models else name,
            "device_weight_bytes": weights,
            "host_weight_bytes": sum(table.nbytes for table in host.tensors.values()) if host else 0,
            "cache_bytes": cache_bytes(filled_cache(model, _passages(text, batch, context), LINES[name].static)),
            "peak_decode_bytes": weights + _extra_memory(device, functools.partial(decode_steps, name, context, 2)),
        }
        timed(model, context if device.is_cuda else min(context, 64), None)
    prefill, decode = ({name: list[float]() for name in models} for _ in range(2))
    # As in serving, no length comes twice, so that nothing planned or allocated for a shape is used again.
    for turn in range(max(rounds, prefills)):
        for name, model in models.items():
            if turn < prefills and not LINES[name].static:
                prefill[name].append(timed(model, context + 1 + turn, None))
            if turn < rounds:
                decode[name] += decode_steps(name, context + turn * DECODE_STEPS, DECODE_STEPS)[UNTIMED_STEPS:]
    return {
        name: line | {"prefill": summary(prefill[name]) if prefill[name] else None, "decode": summary(decode[name])}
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
