"""Replaces the parts of torch and of Python's thread pools through which work is placed and ordered."""

import gc
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

from tests.support.streams import order
from tests.support.streams.collectives import Collectives
from tests.support.streams.memory import DEVICE, PINNED, Memory
from tests.support.streams.operators import CPU, Operators, is_gpu
from tests.support.streams.order import this_thread

GPU = torch.device("cuda", 0)


@contextmanager
def pretend_gpu():
    """Gives the `Memory` that collects the hazards. Tensors on `GPU` are CPU tensors that say otherwise."""
    memory = Memory()
    collectives = Collectives(memory)
    with pytest.MonkeyPatch.context() as patch, _without_collection(), Operators(memory, collectives):
        patch.setattr(order, "THREADS", order.Threads())
        patch.setattr(dist.Work, "wait", lambda work, *_: collectives.wait(work))
        _pretend_streams(patch)
        _pretend_places(patch, memory)
        _pretend_moves(patch, memory)
        _follow_threads(patch, lambda: Operators(memory, collectives))
        yield memory


@contextmanager
def _without_collection():
    """The garbage collector would free tensors on whichever thread happens to be running."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _pretend_streams(patch):
    def set_stream(stream):
        this_thread().stream = stream

    @contextmanager
    def on_stream(stream):
        outer = this_thread().stream
        set_stream(stream or outer)
        try:
            yield
        finally:
            set_stream(outer)

    replacements = {
        "Stream": order.Stream,
        "Event": order.Event,
        "stream": on_stream,
        "set_stream": set_stream,
        "current_stream": lambda device=None: this_thread().stream,
        "default_stream": lambda device=None: order.MAIN,
        "synchronize": lambda device=None: this_thread().wait_for_device(),
        "set_device": lambda device: None,
        "current_device": lambda: GPU.index,
        "get_device_capability": lambda device=None: (9, 0),
        "_lazy_init": lambda: None,
    }
    for name, replacement in replacements.items():
        patch.setattr(torch.cuda, name, replacement)
    patch.setattr(torch.accelerator, "current_stream", replacements["current_stream"])


def _pretend_places(patch, memory):
    real_device = Tensor.device.__get__
    device = property(lambda x: GPU if memory.place(x) == DEVICE else real_device(x))
    patch.setattr(Tensor, "device", device)
    patch.setattr(Tensor, "is_cuda", property(lambda x: x.device == GPU))
    patch.setattr(Tensor, "is_cpu", property(lambda x: x.device == CPU))
    patch.setattr(Tensor, "is_pinned", lambda x: memory.place(x) == PINNED)
    patch.setattr(Tensor, "record_stream", lambda x, stream: memory.block(x).streams.add(stream))
    patch.setattr(torch.UntypedStorage, "resize_", lambda storage, size: memory.resize(storage, size))


def _pretend_moves(patch, memory):
    """Each becomes a `copy_`, where torch would return the tensor itself or read it without an operator."""
    real_to, real_numpy, real_tolist, real_tensor = Tensor.to, Tensor.numpy, Tensor.tolist, torch.tensor

    def to(x, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = args[0].device
        if is_gpu(device := device or x.device) == x.is_cuda:
            return real_to(x, None if x.is_cuda else device, dtype, copy=copy)
        moved = torch.empty(x.shape, dtype=dtype or x.dtype, device=device, pin_memory=x.is_cuda and non_blocking)
        return moved.copy_(x, non_blocking)

    def numpy(x):
        """What is done with the array cannot be seen, so a pinned one counts as written."""
        if x.is_cuda:
            raise TypeError("NumPy cannot read a tensor on the device")
        memory.use("numpy", None, [x], [x] * x.is_pinned())
        return real_numpy(x)

    def tolist(x):
        memory.use("tolist", None, [x := x.cpu()])
        return real_tolist(x)

    def tensor(data, *, device=None, **options):
        return (
            real_tensor(data, **options).to(device) if is_gpu(device) else real_tensor(data, device=device, **options)
        )

    patch.setattr(Tensor, "to", to)
    patch.setattr(Tensor, "cpu", lambda x: x.to(CPU))
    patch.setattr(Tensor, "cuda", lambda x, device=None, non_blocking=False: x.to(GPU, non_blocking=non_blocking))
    patch.setattr(Tensor, "pin_memory", lambda x: x if x.is_pinned() else torch.empty_like(x, pin_memory=True).copy_(x))
    patch.setattr(Tensor, "numpy", numpy)
    patch.setattr(Tensor, "tolist", tolist)
    patch.setattr(torch, "tensor", tensor)


def _follow_threads(patch, new_mode):
    """A task knows what its submitter knew, and whoever takes its result knows what the task knew."""
    real_submit, real_set_result, real_result = ThreadPoolExecutor.submit, Future.set_result, Future.result

    def submit(pool, task, /, *args, **kwargs):
        known = this_thread().knowledge()

        def run():
            this_thread().learn(*known)
            with new_mode():
                return task(*args, **kwargs)

        return real_submit(pool, run)

    def set_result(future, value):
        future.knowledge = this_thread().knowledge()
        real_set_result(future, value)

    def result(future, timeout=None):
        real_result(future, timeout)
        this_thread().learn(*future.knowledge)
        return real_result(future)

    patch.setattr(ThreadPoolExecutor, "submit", submit)
    patch.setattr(Future, "set_result", set_result)
    patch.setattr(Future, "result", result)
