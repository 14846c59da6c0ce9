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
from pretrain.bench.llama_twin import has_llama_twin, require_llama_twin, with_tables, without_tables
from pretrain.bench.text import real_tokens
from pretrain.bench.timing import machine, summary
from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.hf.model.configuration import MemoryAttentionConfig
from pretrain.hf.model.decoder_layer import CUDA_ATTENTION
from pretrain.hf.model.keys import config_keys
from pretrain.hf.model.modeling import MemoryAttentionForCausalLM
from pretrain.hf.model.recall import RecallCache
from pretrain.hf.model.recall_trial import VERDICTS
from pretrain.model.lookback import WithinBatch, recent_tokens
from pretrain.model.spec.part import Cache
from pretrain.model.token_classes import spelt
from pretrain.parallel.device import Device

log = logging.getLogger(__name__)


class Line(NamedTuple):
    """One line of the table, whose times are given relative to those of the line `against`."""

    against: str
    # llama, standard, or the config's model with its tables.
    model: str = "tables"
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


def chosen_lines(config: RunConfig, names: Sequence[str]) -> dict[str, Line]:
    """Those that are named and their baselines, or else all that this model can run."""
    require_llama_twin(without_tables(config).model.architecture)
    arch = with_tables(config).model.architecture
    why_no_recall = arch.why_not_cache(Cache.RECALL)
    for name in names:
        if name not in LINES:
            raise UserError(f"There is no line {name!r}. Choose from: {', '.join(LINES)}.")
        if LINES[name].recall and why_no_recall:
            raise UserError(f"{name} cannot run, because {why_no_recall}.")
    # A Llama would differ from such a model by more than its tables.
    lines = LINES if has_llama_twin(arch) else LINES | {"MA": Line("Standard")}
    wanted = {*names, *(lines[name].against for name in names)} or set(lines)
    return {name: line for name, line in lines.items() if name in wanted and not (line.recall and why_no_recall)}


def build_models(config: RunConfig, lines: dict[str, Line], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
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
    for name, line in lines.items():
        model = models[name] = _empty_model(config, line).eval()
        model.load_state_dict(
            {key: random_like(key, blank.shape) for key, blank in model.state_dict().items()}, assign=True
        )
        if line.model == "llama":
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
        elif line.tables == "host":
            on_device = _empty_model(config, line._replace(tables="device")).model.state_dict()
            on_host = on_device.keys() - model.model.state_dict().keys()
            model.host_tables.tensors = {
                key: random_like(f"model.{key}", on_device[key].shape).cpu() for key in on_host
            }
    return models


def _empty_model(config: RunConfig, line: Line) -> Any:
    arch = (with_tables if line.model == "tables" else without_tables)(config).model.architecture
    # Merging tokens costs the same whichever are merged.
    classes = spelt(range(arch.vocab_size)) if arch.merge_tokens else None
    with torch.device("meta"):
        if line.model == "llama":
            return LlamaForCausalLM(llama_config(arch, config.data.seq_len))
        settings = MemoryAttentionConfig(
            **config_keys(arch), folded=arch.has_tables, table_bits=line.bits, token_classes=classes
        )
        return MemoryAttentionForCausalLM(settings, tables=line.tables, recall=line.recall)


def filled_cache(model: Any, ids: torch.Tensor, static: bool = False) -> Any:
    """With copies of the first token's keys. A decode step costs the same as after a prefill of those IDs."""
    config, tokens = model.config, ids.shape[1]
    recall, size = getattr(model, "recall", False), tokens + DECODE_STEPS if static else None
    cache = (
        RecallCache(config, size) if recall else StaticCache(config, size) if static else DynamicCache(config=config)
    )
    with sdpa_kernel(CUDA_ATTENTION):
        model(ids[:, :1], cache=cache, use_cache=True)
    for number, layer in enumerate(cache.layers):
        if not (recall and number in cache.token_layers.values()):
            cache.update(
                *(part[:, :, :1].expand(-1, -1, tokens - 1, -1) for part in (layer.keys, layer.values)), number
            )
    if recall:
        positions = torch.arange(tokens, device=model.device)[None]
        recent = recent_tokens(ids, WithinBatch(positions), model.model.arch.longest_ngram)
        cache.append_tokens(recent[:, 1:], positions[:, 1:], config.window_size)
    return cache


def cache_bytes(cache: Any) -> int:
    return sum(part.untyped_storage().nbytes() for layer in cache.layers for part in (layer.keys, layer.values))


def _passages(text: torch.Tensor, batch: int, tokens: int) -> torch.Tensor:
    return text[(torch.randint(len(text), (batch, 1)) + torch.arange(tokens)).to(text.device) % len(text)]


@torch.inference_mode()
def bench_inference(
    config: RunConfig,
    dtype: str | None,
    batches: Sequence[int],
    contexts: Sequence[int],
    rounds: int,
    prefills: int,
    names: Sequence[str] = (),
) -> dict[str, Any]:
    lines, device = chosen_lines(config, names), Device(0)
    kind = torch.bfloat16 if (dtype == "bf16" if dtype else device.is_cuda) else torch.float32
    device.prepare_for(kind)
    models, (ids, source) = build_models(config, lines, device.torch, kind), real_tokens(config)
    text = torch.from_numpy(ids).to(device.torch)
    points = []
    for batch in batches:
        for context in contexts:
            log.info("Batch %d, context %d", batch, context)
            measured = _point(models, text, device, batch, context, rounds, prefills)
            for name, line in lines.items():
                measured[name]["against"] = line.against if line.against in lines else name
            points.append({"batch": batch, "context": context, "lines": measured})
    shape = config.model.model_dump()
    return {
        "format_version": 1,
        "machine": machine(device.name),
        "dtype": str(kind),
        "model": shape,
        "is_plain_ma": has_llama_twin(with_tables(config).model.architecture),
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
            "device_weight_bytes": weights,
            "host_weight_bytes": sum(table.nbytes for table in host.tensors.values()) if host else 0,
            "cache_bytes": cache_bytes(filled_cache(model, _passages(text, batch, context), LINES[name].static)),
            "peak_decode_bytes": weights + _extra_memory(device, functools.partial(decode_steps, name, context, 2)),
        }
        timed(model, context if device.is_cuda and prefills else min(context, 64), None)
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
