"""Follows a step's operators: the memory that their results hold, their FLOPs, and their collectives."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrain.bench.traffic import is_collective, sent_by
from pretrain.parallel.groups import ProcessGroups
from pretrain.trace.operators import FLOPS


class Recorder(TorchDispatchMode):
    def __init__(self, fake_tensors: FakeTensorMode, groups: ProcessGroups) -> None:
        super().__init__()
        self._fake_tensors = fake_tensors
        among_data = (groups.data, groups.shards, groups.copies, groups.expert_shards)
        self._ranks = {group.group_name: "data" for group in among_data if group}
        self._ranks |= {groups.tensor.group_name: "tensor", groups.context.group_name: "context"}
        self._ranks |= {groups.experts.group_name: "experts"} if groups.experts else {}
        self._on_device: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}
        self._on_host: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.restart()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """torch.compile would otherwise leave everything under this mode uncompiled."""
        return True

    def restart(self) -> None:
        self._held = self._peak = sum(size for _, size in self._on_device.values())
        self._flops = self._launches = self._copied = self._waits = 0
        self._calls: Counter[str] = Counter()
        self._sent: Counter[str] = Counter()

    def leave_to_host(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            self._on_host.add(storage)
            self._release(id(storage))

    def resize(self, storage: UntypedStorage, size: int) -> UntypedStorage:
        """In place of `UntypedStorage.resize_`, by which FSDP and DeepSpeed free a tensor and bring it back."""
        torch._C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
        if id(storage) in self._on_device:
            self._release(id(storage))
            self._hold(storage)
        return storage

    def note_copy(self, size: int) -> None:
        """Between host and device."""
        self._launches += 1
        self._copied += size

    def note_wait(self) -> None:
        """Of the host for the device."""
        self._waits += 1

    def figures(self) -> dict[str, Any]:
        return {
            "peak_device_bytes": self._peak,
            "flops": self._flops,
            "launches": self._launches,
            "host_waits": self._waits,
            "collectives": self._calls.total(),
            "collective_bytes": self._sent.total(),
            "collectives_among": {
                ranks: {"calls": self._calls[ranks], "bytes": self._sent[ranks]}
                for ranks in ("tensor", "context", "experts", "data", "all")
            },
            "host_and_device_bytes": self._copied,
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = [leaf for leaf in tree_leaves(result) if self._is_on_device(leaf)]
        if is_collective(func):
            group, size = sent_by(func, args)
            ranks = self._ranks.get(group.group_name, "all")
            self._calls[ranks] += group.size() > 1
            self._sent[ranks] += size
        if results and not func.is_view and "empty" not in func._opname:
            self._launches += 1
            self._flops += FLOPS[func._opname](*args) if func._opname in FLOPS else 0
        for tensor in results:
            self._hold(tensor.untyped_storage())
        return result

    def _is_on_device(self, value: Any) -> bool:
        """The compiler has fake tensors of its own."""
        if not isinstance(value, FakeTensor) or value.fake_mode is not self._fake_tensors:
            return False
        return value.fake_device.type != "meta" and value.untyped_storage() not in self._on_host

    def _hold(self, storage: UntypedStorage) -> None:
        if (key := id(storage)) not in self._on_device:
            self._on_device[key] = weakref.ref(storage, lambda _: self._release(key)), storage.nbytes()
            self._held += storage.nbytes()
            self._peak = max(self._peak, self._held)

    def _release(self, key: int) -> None:
        self._held -= self._on_device.pop(key, (None, 0))[1]
