"""Where each storage lives and who has used which of its bytes, and the hazards that follow from that."""

import sys
import threading
import traceback
import weakref
from typing import NamedTuple

import torch

from tests.support.streams.order import Lane, latest, this_thread

DEVICE, PINNED, PAGEABLE = "device", "pinned", "pageable"


class Use(NamedTuple):
    lane: Lane
    start: int
    stop: int
    writes: bool

    def conflicts_with(self, other):
        return (self.writes or other.writes) and self.start < other.stop and other.start < self.stop

    def __str__(self):
        return f"{'write' if self.writes else 'read'} by {self.lane}"


class Block:
    def __init__(self, storage, place):
        self.storage, self.place = weakref.ref(storage), place
        # The stream that allocated it, and those that `record_stream` named.
        self.streams = {this_thread().stream}
        # For each use, its lane's count and its description when it last happened.
        self.uses = {}


class Memory:
    def __init__(self):
        self.hazards = set()
        # The operation, lane and place of every use, by which a test can tell that it checked something.
        self.seen = set()
        self._blocks = {}
        # Reentrant, because a storage can be freed at any point.
        self._lock = threading.RLock()

    def block(self, tensor, place=PAGEABLE):
        """`place` is for a storage that is met for the first time."""
        storage = tensor.untyped_storage()
        with self._lock:
            if storage._cdata not in self._blocks:
                self._blocks[storage._cdata] = Block(storage, place)
                weakref.finalize(storage, self._free, storage._cdata).atexit = False
            return self._blocks[storage._cdata]

    def place(self, tensor):
        block = self._blocks.get(tensor.untyped_storage()._cdata)
        return block.place if block else PAGEABLE

    def host_blocks(self):
        """Each with the addresses of its bytes. Holding a device storage here could move its free to this thread."""
        for block in self._blocks.copy().values():
            if block.place != DEVICE and (storage := block.storage()) is not None:
                yield block, range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def use(self, name, stream, reads=(), writes=()):
        """One operation on tensors, on `stream` or else on the host."""
        tensors = [(x, False) for x in reads] + [(x, True) for x in writes]
        self.use_bytes(
            name, stream, [(self.block(x), *_byte_range(x), is_write) for x, is_write in tensors if x.numel()]
        )

    def use_bytes(self, name, stream, ranges):
        (lane, clock), what = this_thread().advance(stream), f"{name} in {_product_function()}"
        with self._lock:
            for block, *span in ranges:
                use = Use(lane, *span)
                self.seen.add((name, str(lane), block.place))
                for earlier, (count, other) in block.uses.items():
                    if count > clock.get(earlier.lane, 0) and use.conflicts_with(earlier):
                        self.hazards.add(f"unordered {block.place} memory: {earlier} ({other}), {use} ({what})")
                block.uses[use] = clock[lane], what

    def resize(self, storage, size):
        """FSDP frees a gathered weight so, and later gives it new memory from the current stream."""
        with self._lock:
            if block := self._blocks.get(storage._cdata):
                self._free(storage._cdata)
                self._blocks[storage._cdata] = Block(storage, block.place)
        return torch._C.StorageBase.resize_(storage, size)

    def _free(self, key):
        """The allocator gives device memory to its stream's next tensor, once the recorded streams have got this far.

        Pinned memory is safe: its allocator records the stream of every copy by itself.
        """
        with self._lock:
            block, before_reuse = self._blocks.pop(key), {}
            if block.place != DEVICE:
                return
            for stream in block.streams:
                before_reuse = latest(before_reuse, this_thread().tail(stream))
            for use, (count, what) in block.uses.items():
                if use.lane.stream not in block.streams and count > before_reuse.get(use.lane, 0):
                    self.hazards.add(f"freed early: {use} ({what})")


def _byte_range(tensor):
    """From its first byte to its last, with any gaps."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + last + 1) * tensor.itemsize


def _product_function():
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("pretrain."):
            return frame.f_code.co_qualname
    return "other code"
