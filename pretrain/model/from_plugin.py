"""Runs a plugin's module as a mixer or a feed-forward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from pretrain.model.context import Context, Rows
from pretrain.model.layers import Layers
from pretrain.model.part import PartModule, Place
from pretrain.model.rope import rotate
from pretrain.model.spec.plugin_parts import PluginMixer, PluginPart
from pretrain.model.weights import declare


class MixerContext:
    """What a plugin's mixer is given. Through it, documents, padding and caches are handled for the plugin."""

    def __init__(self, context: Context, name: str, reach: int, heads: tuple[tuple[int, int], ...]) -> None:
        self._context, self._name, self._reach, self._heads = context, name, reach, heads
        self.depth = context.lookback.depth
        self.has_attended = self._has_looked_back = False

    def rotate(self, x: Tensor) -> Tensor:
        return rotate(x, self._context.rotation)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.has_attended or tuple(tuple(x.shape[2:]) for x in (q, k, v)) != self._heads:
            raise ValueError(f"a mixer may attend once, with q, k and v of [batch, tokens] and then {self._heads}")
        self.has_attended, backend = True, self._context.attention
        return backend.attend(q, *backend.extend(k, v))

    def earlier(self, x: Tensor, distances: Sequence[int]) -> list[Tensor]:
        if self._has_looked_back or not 1 <= min(distances) <= max(distances) <= self._reach:
            raise ValueError(f"a mixer may call earlier once, with distances from 1 to its reach, {self._reach}")
        self._has_looked_back = True
        found = self._context.lookback.earlier(x.reshape(*x.shape[:2], -1), distances, self._name)
        return [values.view(x.shape) for values in found]


class PluginModule(PartModule):
    def __init__(self, spec: PluginPart, layers: Layers, place: Place) -> None:
        super().__init__()
        self.part, self.name, self.reach = spec.instance(), place.name, spec.reach
        self.is_mixer, shape = isinstance(spec, PluginMixer), spec.shape
        self.heads = tuple(
            (heads, shape.head_dim) for heads in (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        )
        self.stacks = {path: weight.shape for path, weight in spec.weights.items() if len(weight.shape) > 2}
        for path, weight in spec.weights.items():
            owner, _, attribute = path.rpartition(".")
            module = declare(self.part.get_submodule(owner), weight.role, attribute)
            # Every buffer is stored, since transformers would load any other as zeros.
            if attribute in dict(module.named_buffers(recurse=False)):
                module.register_buffer(attribute, getattr(module, attribute), persistent=True)

    def forward(self, x: Tensor, rows: Rows, context: Context) -> tuple[Tensor, Tensor]:
        if self.is_mixer:
            given = MixerContext(context, self.name, self.reach, self.heads)
            result = self._call_part(x, given)
            if not given.has_attended:  # transformers reads the length so far from any layer of a cache
                context.attention.extend(x[:, :, None, :1], x[:, :, None, :1])
        else:
            result = self._call_part(x)
        output, loss = result if isinstance(result, tuple) else (result, x.new_zeros(x.shape[:2]))
        if torch.is_grad_enabled():
            # Every rank must reduce the same gradients, even of a weight that its tokens did not use.
            loss = loss + sum(0 * weight.flatten()[0] for weight in self.part.parameters())
        return output.to(x.dtype), loss.float()

    def _call_part(self, *inputs: Any) -> Any:
        """Training holds each stack as one tall matrix, which shards evenly. The plugin sees its own shapes."""
        stacks = {
            path: weight.view(self.stacks[path])
            for path, weight in self.part.named_parameters()
            if path in self.stacks and weight.dim() == 2
        }
        return functional_call(self.part, stacks, inputs, tie_weights=False) if stacks else self.part(*inputs)

    def compile_pieces(self, compile: Callable) -> None:
        self.part.forward = compile(self.part.forward)
