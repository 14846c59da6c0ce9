"""MA-Offload: tables that stay on the host, and a worker thread that prefetches their rows for the layers."""

import functools
import json
import math
import mmap
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pretrain.model.memory.quantization import dequantize, quantized_shapes
from pretrain.model.spec.tables import TableSet

STORED_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U8": torch.uint8,
}


class Prefetch(NamedTuple):
    # How many layers' rows are copied together, and how many such groups are in flight at once.
    group: int
    depth: int


def mapped_tensors(path: Path, names: Sequence[str], *, sparse_reads: bool) -> dict[str, Tensor]:
    """Those of `names` that a safetensors file has. Its own reader cannot turn read-ahead off."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if sparse_reads:
        mapping.madvise(mmap.MADV_RANDOM)
    start = 8 + int.from_bytes(mapping[:8], "little")
    header = {name.removeprefix("model."): entry for name, entry in json.loads(mapping[8:start]).items()}
    tensors = {}
    for name in header.keys() & set(names):
        dtype, shape, offset = (
            STORED_DTYPES[header[name]["dtype"]],
            header[name]["shape"],
            header[name]["data_offsets"][0],
        )
        flat = torch.frombuffer(mapping, dtype=dtype, count=math.prod(shape), offset=start + offset)
        tensors[name] = flat.view(shape)
    return tensors


@functools.cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="host-tables")


# A forked child has the executor and not its thread.
os.register_at_fork(after_in_child=_worker.cache_clear)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Shipment(NamedTuple):
    """Some tables' rows, as one tensor [tables, rows, width] for each part of a table."""

    parts: list[Tensor]
    copied: torch.cuda.Event | None


class HostTables:
    """Not parameters, so that nothing that moves or casts a model touches them."""

    def __init__(self, sets: Sequence[TableSet], mapped: bool, bits: int | None = None) -> None:
        self.mapped, self.bits = mapped, bits
        # By each table's name in the base model, the shape of each of its parts.
        self._shapes = {
            name: quantized_shapes(*table_set.shape, table_set.head_dim, bits) if bits else {"weight": table_set.shape}
            for table_set in sets
            for name in table_set.module_names
        }
        self.tensors: dict[str, Tensor] = {}

    def load(self, files: Sequence[str], dtype: torch.dtype) -> None:
        shapes = {f"{name}.{part}": shape for name, parts in self._shapes.items() for part, shape in parts.items()}
        for file in files:
            for name, table in mapped_tensors(Path(file), list(shapes), sparse_reads=self.mapped).items():
                self.tensors[name] = table if self.mapped else _cast(table, dtype, copy=True)
        for name, shape in shapes.items():
            if name not in self.tensors or self.tensors[name].shape != shape:
                raise ValueError(f"The model's files have no {name} of shape {shape}.")

    def ship(self, names: Sequence[str], row_ids: Tensor, device: torch.device) -> Future[Shipment]:
        """The tables must be of one set."""
        if not self.tensors:
            raise ValueError("Host tables are read from a model's files. Load the model with from_pretrained.")
        return _worker().submit(self._bring, names, row_ids, device)

    def _bring(self, names: Sequence[str], row_ids: Tensor, device: torch.device) -> Shipment:
        is_cuda, parts = device.type == "cuda", []
        if is_cuda:
            torch.cuda.set_device(device)  # both are for this thread alone
            torch.cuda.set_stream(_copy_stream(device))
        for part, (_, width) in self._shapes[names[0]].items():
            tables = [self.tensors[f"{name}.{part}"] for name in names]
            # torch's pinned allocator reuses a staging buffer only once the copy out of it has finished.
            staging = torch.empty(len(names), len(row_ids), width, dtype=tables[0].dtype, pin_memory=is_cuda)
            for table, out in zip(tables, staging, strict=True):
                torch.index_select(table, 0, row_ids, out=out)
            parts.append(staging.to(device, non_blocking=is_cuda))
        return Shipment(parts, _copy_stream(device).record_event() if is_cuda else None)


class Arrivals:
    """One forward pass's rows of one set of tables. The worker never waits for the reader, so neither can hang."""

    def __init__(
        self, tables: HostTables, names: Sequence[str], row_ids: Tensor, dtype: torch.dtype | None, prefetch: Prefetch
    ) -> None:
        self._tables, self._dtype, self._depth = tables, dtype, prefetch.depth
        self._row_ids, self._device = row_ids.cpu(), row_ids.device
        self._waiting = deque(names[i : i + prefetch.group] for i in range(0, len(names), prefetch.group))
        self._in_flight: deque[tuple[Sequence[str], Future[Shipment]]] = deque()
        self._arrived: dict[str, list[Tensor]] = {}
        # Several layers may then share it.
        self._is_only_table = len(names) == 1
        self._top_up()

    def rows(self, name: str) -> Tensor:
        if self._in_flight and name in self._in_flight[0][0]:
            self._receive(*self._in_flight.popleft())
            self._top_up()
        if name not in self._arrived:  # out of turn, as when gradient checkpointing runs a layer again
            self._receive([name], self._tables.ship([name], self._row_ids, self._device))
        arrived = self._arrived[name] if self._is_only_table else self._arrived.pop(name)
        parts, bits = [_cast(part, self._dtype) for part in arrived], self._tables.bits
        return dequantize(parts[0], parts[1], bits) if bits else parts[0]

    def _top_up(self) -> None:
        while self._waiting and len(self._in_flight) < self._depth:
            names = self._waiting.popleft()
            self._in_flight.append((names, self._tables.ship(names, self._row_ids, self._device)))

    def _receive(self, names: Sequence[str], shipment: Future[Shipment]) -> None:
        parts, copied = shipment.result()
        if copied is not None:
            torch.cuda.current_stream(self._device).wait_event(copied)
            for part in parts:  # allocated on the copy stream, which could reuse them while the layers still read
                part.record_stream(torch.cuda.current_stream(self._device))
        self._arrived |= {name: [part[number] for part in parts] for number, name in enumerate(names)}


class HostTable(nn.Module):
    """Stands where the table would, so that hooks are called, and PEFT refuses it and does not skip it."""

    def __init__(self, tables: HostTables, name: str) -> None:
        super().__init__()
        self._tables, self._name = tables, name

    @torch.compiler.disable(reason="tables on the host are read by another thread")
    def forward(self, row_ids: Tensor, arrivals: Arrivals | None = None) -> Tensor:
        arrivals = arrivals or Arrivals(self._tables, [self._name], row_ids.flatten(), None, Prefetch(1, 1))
        return arrivals.rows(self._name).to(row_ids.device).unflatten(0, row_ids.shape)


def _cast(part: Tensor, dtype: torch.dtype | None, copy: bool = False) -> Tensor:
    return part.to(dtype if dtype and part.is_floating_point() else part.dtype, copy=copy)
