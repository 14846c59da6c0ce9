"""Linear attention under transformers' masks and caches. Its cache has the same size however long the text is."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, StaticCache, StaticLayer

from pretrain.model.delta_rule import Writes, delta_rule


class StateLayer(DynamicLayer):
    """`keys` are the convolution's last inputs, and `values` the state, so that beams treat them as they do any.

    transformers' own layer for linear attention would shift padding into the convolution.
    """

    is_croppable = False
    keys: Any
    values: Any
    length = 0

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens: int) -> None:
        raise ValueError("A linear layer's state cannot be taken back to an earlier token, as assisted decoding needs.")

    def reset(self) -> None:
        self.keys, self.values, self.length, self.is_initialized = None, None, 0, False


def use_state_layers(cache: Any, layers: tuple[int, ...]) -> None:
    if cache is None or not layers:
        return
    is_static = isinstance(cache, StaticCache) or any(isinstance(layer, StaticLayer) for layer in cache.layers)
    if is_static or cache.offloading:
        raise ValueError("Linear attention keeps its state only in a dynamic cache that is not offloaded.")
    while len(cache.layers) <= max(layers):  # it was made without a config
        cache.layers.append(cache.layer_class_to_replicate())
    for layer in layers:
        if not isinstance(cache.layers[layer], StateLayer):
            if cache.layers[-1].get_seq_length() and not isinstance(cache.layers[-1], StateLayer):
                raise ValueError(
                    "This cache holds no state of linear attention. Let this model fill it from the start."
                )
            cache.layers[layer] = StateLayer()


class CachedRecurrence(NamedTuple):
    """One layer's `Recurrence` for one forward pass. Padding may lie anywhere."""

    # [batch, new tokens]
    is_real: Tensor
    depth: Tensor
    kept: StateLayer | None

    def earlier(self, x: Tensor, count: int) -> list[Tensor]:
        past = self.kept.keys if self.kept and self.kept.length else x.new_zeros(len(x), count, x.shape[2])
        is_real = torch.nn.functional.pad(self.is_real.to(x.device), (count, 0), value=True)
        # With the padding moved to the front, the tokens before each real one lie just before it.
        packed = torch.cat([past, x], dim=1).take_along_dim(is_real.byte().argsort(stable=True)[..., None], 1)
        places = (is_real.cumsum(1) + (~is_real).sum(1, keepdim=True) - 1)[:, count:, None]
        if self.kept is not None:
            self.kept.keys = packed[:, -count:].clone()
        depth = self.depth[..., None].to(x.device)
        return [packed.take_along_dim(places - back, 1).where(depth >= back, 0) for back in range(1, count + 1)]

    def scan(self, writes: Writes) -> Tensor:
        is_real, kept = self.is_real.to(writes.v.device), self.kept
        writes = writes._replace(decay=writes.decay * is_real[..., None], beta=writes.beta * is_real[..., None])
        starts = is_real & (self.depth.to(is_real.device) == 0)
        mixed, state = delta_rule(writes, starts, kept.values if kept and kept.length else None)
        if kept is not None:
            kept.values, kept.length, kept.is_initialized = state, kept.length + mixed.shape[1], True
            kept.dtype, kept.device = mixed.dtype, mixed.device
        return mixed
