"""Runs collectives through gloo, and orders those on device tensors as torch's NCCL backend does.

A synchronous one runs on the current stream. An asynchronous one runs on its group's own stream, which first waits
for the current one. `Work.wait` makes the current stream wait, never the host, and until then the tensors stay alive.
"""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.support.streams.memory import DEVICE
from tests.support.streams.operators import by_name, tensors_in
from tests.support.streams.order import Stream, this_thread

WAIT_FOR_GLOO = dist.Work.wait


class Collectives:
    def __init__(self, memory):
        self._memory, self._streams = memory, defaultdict(lambda: Stream(name="NCCL"))
        self._ends, self._kept_alive = {}, {}

    def run(self, func, args, kwargs):
        """Every c10d operator writes its first argument, and reads the others."""
        result, work = _run_on_copies(func, args, kwargs)
        values, tensors = by_name(func, args, kwargs), tensors_in(args)
        stream = this_thread().stream if any(self._memory.place(x) == DEVICE for x in tensors) else None
        if overlaps := stream and values.get("async_op", True):
            current, stream = stream, self._streams[dist.ProcessGroup.unbox(values["process_group"]).group_name]
            stream.wait_stream(current)
        self._memory.use(func._opname, stream, tensors_in(args[1:]), tensors_in(args[0]))
        if overlaps:
            self._ends[work], self._kept_alive[work] = stream.record_event(), tensors
        return result

    def wait(self, work):
        if work in self._ends:
            self._ends[work].wait()
            self._kept_alive.pop(work, None)
        return True


def _run_on_copies(func, args, kwargs):
    """gloo would keep the tensors themselves for a while, and then free them on a thread of its own."""
    copies = tree_map_only(torch.Tensor, torch.clone, args)
    result = func(*copies, **kwargs)
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    WAIT_FOR_GLOO(work)
    for tensor, copy in zip(tensors_in(args[0]), tensors_in(copies[0]), strict=True):
        tensor.copy_(copy)
    return result, work
