"""The rules that join a token's memory to its contextual part. docs/how-to/plugins.md shows how to add one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # configs are checked against this file without importing torch
    from torch import Tensor


class Mix(NamedTuple):
    # Takes the context and the memory, both [..., heads, head_dim], and the weight. It must treat each head alone.
    combine: "Callable[[Tensor, Tensor, Tensor], Tensor]"
    # The starting value of a weight that each layer learns, or None for a rule without one.
    start: float | None = None
    # Whether that weight is [head_dim] and not one number.
    per_channel: bool = False
    # Whether the rule is a weighted sum, which MA-Recall can apply after attending.
    linear: bool = False


MIXES = {
    "add": Mix(lambda context, memory, _: context + memory, linear=True),
    "lerp": Mix(lambda context, memory, share: (1 - share) * context + share * memory, start=0.5, linear=True),
    "scale": Mix(lambda context, memory, gain: context + gain * memory, start=1.0, linear=True),
}
