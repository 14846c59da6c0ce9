"""The tokens before each new one, as transformers' masks, packed samples and caches define them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from pretrain.hf.model.recall import RecallCache, RoomyLayer
from pretrain.hf.model.recurrent_state import StateLayer
from pretrain.model.lookback import TOKEN_IDS, document_depth
from pretrain.model.spec.architecture import Architecture

PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer, RoomyLayer, StateLayer)
# An additive mask hides a token with its dtype's minimum, -1e9 or -1e4, depending on who made it.
HIDING_BIAS = -1e3


class Reach(NamedTuple):
    """What a model needs of the earlier tokens. It is worked out once, since a compiled forward pass could not."""

    tokens: int
    # A layer that sees farthest back, and its window.
    layer: int
    window: int | None
    num_layers: int
    # Those that keep something in the cache. Each gets a layer of it, so that beams and cropping cover them.
    owners: tuple[str, ...]

    @classmethod
    def of(cls, arch: Architecture) -> "Reach | None":
        if not any(part.reach or part.looks_back for part in arch.parts):
            return None
        parts = {
            f"layers.{n}.{name}": part for n, block in enumerate(arch.blocks) for name, part in block.parts.items()
        }
        owners = [TOKEN_IDS] if arch.longest_ngram > 1 else []
        with_state = {f"layers.{layer}.attn" for layer in arch.state_layers}
        owners += [name for name, part in parts.items() if part.looks_back and part.reach and name not in with_state]
        layer = next((n for n, block in enumerate(arch.blocks) if block.mixer.window is None), 0)
        return cls(arch.reach, layer, arch.blocks[layer].mixer.window, arch.num_layers, tuple(owners))


class CachedLookback(NamedTuple):
    # [batch, new tokens, reach]: where the token k + 1 back is among the cached and the new ones, or -1 if nowhere.
    places: Tensor
    depth: Tensor
    # False at padding.
    is_real: Tensor
    cache: Any
    slots: dict[str, int]

    def earlier(self, x: Tensor, distances: Sequence[int], owner: str) -> list[Tensor]:
        if self.cache is not None:
            x = self.cache.update(x[:, None], x[:, None, :, :0], self.slots[owner])[0][:, 0]
        chosen = (self.places[:, :, back - 1, None].to(x.device) for back in distances)
        return [x.take_along_dim(places.clamp(min=0), 1).where(places >= 0, 0) for places in chosen]


def cached_lookback(reach: Reach, mask: Any, positions: Tensor, batch: int, cache: Any, packs: bool) -> CachedLookback:
    """Call it before the cache is updated. `mask` is the attention mask as the caller gave it.

    With `packs`, a sample starts wherever the positions do not go up by one.
    """
    tokens, device = positions.shape[1], positions.device
    first_slot = reach.num_layers + (len(cache.token_layers) if isinstance(cache, RecallCache) else 0)
    slots = {owner: first_slot + number for number, owner in enumerate(reach.owners)}
    past, length, offset = 0, tokens, 0
    if cache is not None:
        past = cache.get_seq_length()
        if slots and len(cache.layers) < first_slot + len(slots):
            _add_layers(cache, first_slot + len(slots), reach, past)
        length, offset = cache.get_mask_sizes(tokens, first_slot if slots else reach.layer)
        if slots and cache.layers[first_slot].is_sliding:
            require_short_gaps(reach, mask)
        elif slots and isinstance(mask, Tensor) and mask.dim() == 4:  # it begins where the window does
            mask = nn.functional.pad(_is_shown(mask), (cache.get_mask_sizes(tokens, reach.layer)[1], 0))
    new_places = (torch.arange(tokens, device=device) + (past - offset)).expand(batch, -1)
    visible = _visible(mask, offset, length, device).expand(batch, -1, -1)
    counted = visible.cumsum(-1)
    own_places = new_places.reshape(batch, visible.shape[1], -1)
    before = (counted - visible.long()).gather(2, own_places).view(batch, tokens, 1)
    is_real = visible.gather(2, own_places).view(batch, tokens)
    back = torch.arange(1, max(reach.tokens, 1) + 1, device=device)
    places = torch.searchsorted(counted, (before - back + 1).view(batch, visible.shape[1], -1)).view(batch, tokens, -1)
    if packs:
        before = document_depth(positions.diff(prepend=positions[:, :1]) != 1)[..., None]
    # Beyond a cache's window only the positions still count the tokens.
    depth = before[..., 0] if isinstance(offset, int) and offset == 0 else positions
    return CachedLookback(places.where(before >= back, -1), depth, is_real, cache, slots)


def _visible(mask: Any, offset: int, length: int, device: torch.device) -> Tensor:
    """[batch or 1, new tokens or 1, length], false at padding and at anything else that the mask hides."""
    if mask is None:
        return torch.ones(1, 1, length, dtype=torch.bool, device=device)
    if not isinstance(mask, Tensor):
        raise ValueError(f"N-grams follow the attention mask, so it must be a tensor, not a {type(mask).__name__}.")
    if mask.dim() == 2:
        return nn.functional.pad(mask.bool(), (-offset, offset + length - mask.shape[1]))[:, None]
    return _is_shown(mask[:, 0, :, :length])


def _is_shown(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > HIDING_BIAS


def require_short_gaps(reach: Reach | None, mask: Any) -> None:
    """For a static cache, which has room only for the window. N-grams look back past padding."""
    if not (reach and reach.window and isinstance(mask, Tensor) and mask.dim() == 2) or torch.compiler.is_compiling():
        return
    for places in (row.nonzero().flatten() for row in mask):
        farthest = places[(torch.arange(len(places), device=places.device) - reach.tokens).clamp(min=0)]
        if (places - farthest >= reach.window).any():
            raise ValueError(
                "Padding within this text pushes tokens that the n-grams need out of a static cache's window. Use the "
                "default cache, or pad only on the left."
            )


def _add_layers(cache: Any, count: int, reach: Reach, past: Any) -> None:
    """Empty ones. Where they can grow they have no window, since padding may lie between an n-gram's tokens."""
    if cache.layers and cache.layers[0].is_initialized and past > 0:
        raise ValueError("This cache holds no token IDs, which n-grams need. Let this model fill it from the start.")
    first = cache.layers[reach.layer] if len(cache.layers) > reach.layer else cache.layer_class_to_replicate()
    if type(first) not in PLAIN_LAYERS or cache.offloading:
        raise ValueError("N-grams keep token IDs in the cache, so it can be neither quantised nor offloaded.")
    for _ in range(count - len(cache.layers)):
        if isinstance(first, StaticLayer):
            options = {"sliding_window": reach.window} if first.is_sliding else {}
            cache.layers.append(type(first)(max_cache_len=first.max_cache_len, **options))
        else:
            cache.layers.append(RoomyLayer() if isinstance(first, RoomyLayer) else DynamicLayer())
