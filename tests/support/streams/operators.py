"""Says of each operator which memory it uses, and whether on the host or on the current stream."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.streams.memory import DEVICE, PAGEABLE, PINNED
from tests.support.streams.order import this_thread

CPU = torch.device("cpu")


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def by_name(func, args, kwargs):
    return {own.name: value for own, value in zip(func._schema.arguments, args, strict=False)} | kwargs


def is_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


class Operators(TorchDispatchMode):
    """Each thread needs one of its own."""

    def __init__(self, memory, collectives):
        super().__init__()
        self._memory, self._collectives = memory, collectives

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, memory = kwargs or {}, self._memory
        if func.namespace == "c10d":
            return self._collectives.run(func, args, kwargs)
        if func is torch.ops.aten.copy_.default and [memory.place(x) for x in args[:2]].count(DEVICE) == 1:
            self._transfer(*args, **kwargs)
            return func(*args, **kwargs)

        inputs = tensors_in([*args, *kwargs.values()])
        on_device = is_gpu(kwargs.get("device")) or any(memory.place(x) == DEVICE for x in inputs)
        place = PINNED if kwargs.get("pin_memory") else DEVICE if on_device else PAGEABLE
        result = _run_on_cpu(func, args, kwargs)

        known = {x.untyped_storage()._cdata for x in inputs}
        new = [x for x in tensors_in(result) if x.untyped_storage()._cdata not in known]
        for tensor in new:
            memory.block(tensor, place)
        written = _written(func, args, kwargs)
        if new or written or not tensors_in(result):  # otherwise it made a view
            takes_only_shape = func._opname.startswith("new_") or func._opname.endswith("_like")
            # A new tensor counts as written, even if empty: its stream may still be at work on the memory's last owner.
            self._compute(func._opname, place == DEVICE, [] if takes_only_shape else inputs, written + new)
        if on_device and torch.Tag.data_dependent_output in func.tags:
            this_thread().stream.synchronize()
        return result

    def _compute(self, name, on_device, reads, writes):
        memory = self._memory
        if not on_device:
            memory.use(name, None, reads, writes)
            return
        for tensor in writes:
            # C++ sees a CPU tensor, so what it creates beside one shows its place only now.
            memory.block(tensor).place = DEVICE
        memory.use(name, this_thread().stream, [x for x in reads if memory.place(x) == DEVICE], writes)
        if scalars := [x for x in reads if memory.place(x) != DEVICE]:
            memory.use(name, None, scalars)

    def _transfer(self, target, source, non_blocking=False):
        memory, stream = self._memory, this_thread().stream
        if memory.place(source) == PAGEABLE:  # CUDA has taken a copy of it by the time the call returns
            memory.use("copy", None, reads=[source])
            memory.use("copy", stream, writes=[target])
        else:
            memory.use("copy", stream, [source], [target])
        if not non_blocking or memory.place(target) == PAGEABLE:
            stream.synchronize()


def _run_on_cpu(func, args, kwargs):
    if func is torch.ops.aten.addmm.dtype_out:  # only CUDA has it
        *operands, dtype = args
        return torch.addmm(*(x.to(dtype) for x in operands), **kwargs)
    on_cpu = {"device": CPU, "pin_memory": False}
    return func(*args, **{name: on_cpu.get(name, value) for name, value in kwargs.items()})


def _written(func, args, kwargs):
    if func._opname == "all_gather_copy_in":  # FSDP's schema does not say so
        return [args[1]]
    if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
        return []
    values = by_name(func, args, kwargs)
    return tensors_in(
        [values.get(own.name) for own in func._schema.arguments if own.alias_info and own.alias_info.is_write]
    )
