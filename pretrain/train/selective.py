"""Selective recomputation. Products and attention keep their results, and norms and activations are computed again.

A product saves its input for the weight's gradient. Checkpointing the product too would repeat it, with its
collectives, so it is handed a way to compute that input instead.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, UntypedStorage
from torch.utils.checkpoint import checkpoint

_RECIPES: weakref.WeakKeyDictionary[UntypedStorage, Callable[[], Tensor]] = weakref.WeakKeyDictionary()


def recomputed(compute: Callable[[], Tensor]) -> Tensor:
    result = checkpoint(compute, use_reentrant=False, preserve_rng_state=False)
    # The compiler sees the whole block, and keeps nothing that lies in a checkpoint.
    if not torch.compiler.is_compiling():
        _RECIPES[result.untyped_storage()] = compute
    return result


def saving_recipes() -> AbstractContextManager[None]:
    """Within it, autograd keeps no result of `recomputed`."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda saved: saved())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    if (compute := _RECIPES.get(tensor.untyped_storage())) is None:
        kept = tensor.detach()
        return lambda: kept
    view = tensor.shape, tensor.stride(), tensor.storage_offset()

    def unpack() -> Tensor:
        # With gradients on, as before, so that compiled code is not compiled again.
        with torch.enable_grad():
            return compute().detach().as_strided(*view)

    return unpack
