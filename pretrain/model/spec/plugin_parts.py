"""A plugin's mixer or feed-forward. It is a plain torch module, so its description is read from an instance.

A plugin is loaded only on request. Until then its part has no weights and no costs.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pretrain.model.spec.part import Cache, Computing, Mixer, Part, Weight
from pretrain.model.spec.plugins import LayerPlugin
from pretrain.model.spec.roles import STREAM_MATRIX, OptimizerGroup, Role

MEASURED_TOKENS = 64
OWN_MATRIX = replace(STREAM_MATRIX, starts_as_built=True)
OWN_VECTOR = replace(OWN_MATRIX, optimizer_group=OptimizerGroup.VECTOR)
OWN_BUFFER = replace(OWN_VECTOR, is_buffer=True)


class Shape(NamedTuple):
    """What a plugin's constructor is given."""

    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int


class _Costs(NamedTuple):
    flops: int = 0
    kept_values: float = 0
    attends: bool = False


@dataclass(frozen=True, kw_only=True)
class PluginPart(Part):
    name: str
    shape: Shape
    plugin: LayerPlugin | None

    def instance(self, seed: int = 0) -> Any:
        """On the default device. It leaves the process's random state as it was."""
        import torch

        if self.plugin is None:
            raise ValueError(f"The part {self.name!r} is not built in, and its plugin has not been loaded.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.plugin.make(self.shape)

    @property
    def weights(self) -> dict[str, Weight]:
        """By their paths in the plugin's module."""
        return _weights_of(self) if self.plugin else {}

    @property
    def product_flops(self) -> int:
        return _costs_of(self).flops

    def activation_bytes(self, computing: Computing) -> float:
        return _costs_of(self).kept_values * computing.value_bytes

    def elementwise_values(self, is_backward: bool) -> int:
        return round(_costs_of(self).kept_values)

    @property
    def has_auxiliary_loss(self) -> bool:
        return True

    def why_not_cache(self, cache: Cache) -> str | None:
        return f"{self.label} runs as plain torch code" if cache.is_an_engines else None

    @property
    def label(self) -> str:
        return f"the plugin's part {self.name!r}"


@dataclass(frozen=True, kw_only=True)
class PluginMixer(PluginPart, Mixer):
    @property
    def reach(self) -> int:
        return self.plugin.reach if self.plugin else 0

    @property
    def looks_back(self) -> bool:
        return True

    @property
    def attends(self) -> bool:
        return _costs_of(self).attends

    def why_not_context_size(self, ranks: int, tensor_ranks: int) -> str | None:
        if ranks > 1 and self.plugin and not self.plugin.cached:
            return f"cannot split {self.label}, which needs the whole sequence (cached=False)"
        return super().why_not_context_size(ranks, tensor_ranks)

    def why_not_cache(self, cache: Cache) -> str | None:
        if self.plugin and not self.plugin.cached:
            return f"{self.label} needs the whole sequence in every step (cached=False)"
        return super().why_not_cache(cache)


@functools.cache
def _weights_of(part: PluginPart) -> dict[str, Weight]:
    import torch

    with torch.device("meta"), torch.inference_mode(False):
        module = part.instance()

    owners = module.named_modules()
    vectors = {f"{path}.{name}".lstrip(".") for path, owner in owners for name in getattr(owner, "vectors", ())}
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if unknown := vectors - tensors.keys():
        raise ValueError(f"`vectors` lists {min(unknown)}, which is none of its parameters")

    def role(name: str, tensor: Any) -> Role:
        if not tensor.requires_grad:
            return OWN_BUFFER
        return OWN_MATRIX if tensor.dim() > 1 and min(tensor.shape[-2:]) > 1 and name not in vectors else OWN_VECTOR

    return {name: Weight(tuple(tensor.shape), role(name, tensor)) for name, tensor in tensors.items()}


class _CostlessContext:
    """Attention's FLOPs grow with the length, so they are counted apart."""

    def __init__(self, depth: Any) -> None:
        self.depth, self.has_attended = depth, False

    def rotate(self, x: Any) -> Any:
        return x.clone()

    def attend(self, q: Any, k: Any, v: Any) -> Any:
        self.has_attended = True
        return q * (k * v).mean(2, keepdim=True)

    def earlier(self, x: Any, distances: Sequence[int]) -> list[Any]:
        return [x.roll(distance, 1) for distance in distances]


@functools.cache
def _costs_of(part: PluginPart) -> _Costs:
    """What more tokens add. A part may also keep something for all of them, such as a reshaped weight."""
    if part.plugin is None:
        return _Costs()
    few, more = _measured(part, MEASURED_TOKENS), _measured(part, 2 * MEASURED_TOKENS)
    kept_values = max(more.kept_values - few.kept_values, 0) / MEASURED_TOKENS
    return _Costs((more.flops - few.flops) // MEASURED_TOKENS, kept_values, more.attends)


def _measured(part: PluginPart, tokens: int) -> _Costs:
    """From a real forward pass, since a part such as a mixture of experts depends on its input's values."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    kept: dict[int, float] = {}

    def keep(tensor: Any) -> Any:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() / 4
        return tensor

    with torch.device("cpu"), torch.enable_grad():
        module, context = part.instance(), _CostlessContext(torch.arange(tokens)[None])
        x = torch.randn(1, tokens, part.shape.hidden_size, generator=torch.Generator(), requires_grad=True)
        with (
            FlopCounterMode(display=False) as counter,
            torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved),
        ):
            module(x, context) if isinstance(part, Mixer) else module(x)
    for tensor in (x, *module.parameters(), *module.buffers()):
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    return _Costs(counter.get_total_flops(), sum(kept.values()), context.has_attended)
