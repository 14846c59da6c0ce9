"""MA-Recall: a cache of keys and token IDs, from which values are rebuilt."""

import copy
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, StaticCache

from pretrain.hf.model.keys import architecture_of, why_no_recall


def require_recall(config: Any) -> None:
    if reason := why_no_recall(architecture_of(config), vars(config)):
        raise ValueError(f"The recall cache cannot be used: {reason}.")


class RoomyLayer(DynamicLayer):
    """Keeps room for a 64th more keys, so that most decode steps write in place instead of copying the history."""

    keys: Tensor | None
    values: Tensor | None
    _room: Tensor | None = None
    # The view of the room that was last handed out. Cropping replaces `keys`, and the room is then not written again.
    _filled: Tensor | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        held, history = self.get_seq_length(), self.keys
        if not held or history is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().update(key_states, value_states, *args, **kwargs)
        total = held + key_states.shape[-2]
        is_writable = history.is_inference() == torch.is_inference_mode_enabled() and history is self._filled
        if self._room is None or not is_writable or total > self._room.shape[-2]:
            self._room = history.new_empty(*history.shape[:2], total + total // 64, history.shape[-1])
            self._room[:, :, :held] = history
        self._room[:, :, held:total] = key_states
        self.keys = self._filled = self._room[:, :, :total]
        self.values = torch.cat([cast(Tensor, self.values), value_states], dim=-2)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        """The keys are copied, so the room would only take memory."""
        super().reorder_cache(beam_idx)
        self._room = self._filled = None

    def reset(self) -> None:
        super().reset()
        self._room = self._filled = None


class RecallCache(Cache):
    """Keys are kept before QK-norm and RoPE, as values take them. Layers whose values are projected keep both."""

    def __init__(self, config: Any, max_cache_len: int | None = None) -> None:
        """With a length it is a static cache."""
        require_recall(config)
        layers = (StaticCache(config, max_cache_len) if max_cache_len else DynamicCache(config=config)).layers
        layers = [RoomyLayer() if type(layer) is DynamicLayer else layer for layer in layers]
        # IDs and positions are one more layer for each window, so that beams and cropping treat them as they do keys.
        arch = architecture_of(config)
        super().__init__(layers=[*layers, *(copy.deepcopy(layers[first]) for first in arch.windows.values())])
        self.token_layers = {window: len(layers) + number for number, window in enumerate(arch.windows)}

    def append_keys(self, keys: Tensor, layer: int) -> Tensor:
        """Add [batch, tokens, kv_heads, head_dim]. Returns all as [batch, kv_heads, tokens, head_dim], `paired`."""
        keys = paired(keys.transpose(1, 2))
        return self.update(keys, keys.new_empty(*keys.shape[:-1], 0), layer)[0]

    def append_tokens(self, recent: Tensor, positions: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Add the new tokens, as a `TableIndex` takes them. Returns all that the window shows, and its positions."""
        new = recent[:, None].int(), positions.expand(recent.shape[:2])[:, None, :, None].int()
        recent, positions = self.update(*new, self.token_layers[window])
        return recent[:, 0], positions[:, 0, :, 0]


def paired(x: Tensor) -> Tensor:
    """The channels that RoPE turns together, side by side, where they can be read as one complex number."""
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


def unpaired(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)
