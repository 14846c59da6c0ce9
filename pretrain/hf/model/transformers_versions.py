"""What differs between the supported versions of transformers."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, modeling_utils
from transformers.modeling_outputs import BaseModelOutputWithPast

# What this version calls the cache, in arguments and outputs.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


def given_cache(cache: Any, past_key_values: Any, options: dict[str, Any]) -> Any:
    """Under either name. Versions with the older one use `cache` for a paged cache, which is the kernel's option."""
    if CACHE != "cache" and cache is not None and not isinstance(cache, Cache):
        options["cache"] = cache
        return past_key_values
    if cache is not None and past_key_values is not None:
        raise ValueError("Pass cache or past_key_values, not both.")
    if CACHE == "cache" and past_key_values is not None and not torch.compiler.is_compiling():
        warnings.warn("`past_key_values` is deprecated. Pass `cache` instead.", FutureWarning, stacklevel=2)
    return past_key_values if cache is None else cache


def kept_positions(hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    if hasattr(modeling_utils, "slice_logits_to_keep"):
        return modeling_utils.slice_logits_to_keep(hidden, logits_to_keep)
    return hidden[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
