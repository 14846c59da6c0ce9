"""Ways to get stream order wrong, to prove that the checker would notice each."""

import sys
import traceback

import torch
import torch.distributed as dist
from torch import Tensor

from tests.support.streams.order import Stream


def without(owner, method, *callers):
    """Drops the calls of a method that are made inside all of these functions."""

    def plant(patch):
        real = getattr(owner, method)

        def unless_dropped(*arguments):
            stack = {frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe())}
            return None if stack.issuperset(callers) else real(*arguments)

        patch.setattr(owner, method, unless_dropped)

    return plant


def without_wait(*callers):
    return without(Stream, "wait_event", *callers)


def without_record(*callers):
    return without(Tensor, "record_stream", *callers)


def without_work_wait(*callers):
    return without(dist.Work, "wait", *callers)


def pinned_buffers_are_kept_for_reuse(patch):
    """The pinned allocator guards only the buffers that are given back to it."""
    empty, kept = torch.empty, {}

    def reused(*shape, pin_memory=False, **options):
        new = empty(*shape, pin_memory=pin_memory, **options)
        return kept.setdefault((new.shape, new.dtype), new) if pin_memory else new

    patch.setattr(torch, "empty", reused)
