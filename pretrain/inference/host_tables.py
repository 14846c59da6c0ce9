"""MA-Offload: tables that stay on the host, and a worker thread that prefetches their rows for the layers."""

import functools
import json
import math
import mmap
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

STORED_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Prefetch(NamedTuple):
    # How many layers' rows are copied together, and how many such groups are in flight at once.
    group: int
    depth: int


def table_name(layer: int) -> str:
    return f"model.layers.{layer}.attn.m_proj.weight"


def mapped_tensors(path: Path, names: Sequence[str], *, sparse_reads: bool) -> dict[str, Tensor]:
    """Those of `names` that a safetensors file has. Its own reader cannot turn read-ahead off."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if sparse_reads:
        mapping.madvise(mmap.MADV_RANDOM)
    start = 8 + int.from_bytes(mapping[:8], "little")
    header, tensors = json.loads(mapping[8:start]), {}
    for name in header.keys() & set(names):
        dtype, shape, offset = (
            STORED_DTYPES[header[name]["dtype"]],
            header[name]["shape"],
            header[name]["data_offsets"][0],
        )
        tensors[name] = torch.frombuffer(mapping, dtype=dtype, count=math.prod(shape), offset=start + offset).view(
            shape
        )
    return tensors


@functools.cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="host-tables")


# A forked child has the executor and not its thread.
os.register_at_fork(after_in_child=_worker.cache_clear)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class HostTables:
    """Not parameters, so that nothing that moves or casts a model touches them."""

    def __init__(self, layers: Sequence[int], shape: tuple[int, int], mapped: bool) -> None:
        self._names, self._shape, self.mapped = [table_name(layer) for layer in layers], shape, mapped
        self.tensors: dict[str, Tensor] = {}

    def load(self, files: Sequence[str], dtype: torch.dtype) -> None:
        for file in files:
            for name, table in mapped_tensors(Path(file), self._names, sparse_reads=self.mapped).items():
                self.tensors[name] = table if self.mapped else table.to(dtype, copy=True)
        for name in self._names:
            if name not in self.tensors or self.tensors[name].shape != self._shape:
                raise ValueError(f"The model's files have no {name} of shape {self._shape}.")

    def rows(self, row_ids: Tensor, device: torch.device, prefetch: Prefetch) -> Iterator[Tensor]:
        """Each table's rows on `device`, in order. The worker never waits for the reader, so neither can hang."""
        if not self.tensors:
            raise ValueError("Host tables are read from a model's files. Load the model with from_pretrained.")
        groups = deque(self._names[i : i + prefetch.group] for i in range(0, len(self._names), prefetch.group))
        pending: deque[Future[tuple[Tensor, torch.cuda.Event | None]]] = deque()

        def top_up() -> None:
            while groups and len(pending) < prefetch.depth:
                pending.append(_worker().submit(self._bring, groups.popleft(), row_ids, device))

        def arrivals() -> Iterator[Tensor]:
            while pending:
                rows, copied = pending.popleft().result()
                top_up()
                if copied is not None:
                    torch.cuda.current_stream(device).wait_event(copied)
                    # It was allocated on the copy stream, which could reuse it while the layers still read.
                    rows.record_stream(torch.cuda.current_stream(device))
                yield from rows

        top_up()
        return arrivals()

    def _bring(self, names: list[str], row_ids: Tensor, device: torch.device) -> tuple[Tensor, torch.cuda.Event | None]:
        is_cuda, tables = device.type == "cuda", [self.tensors[name] for name in names]
        if is_cuda:
            torch.cuda.set_device(device)  # both are for this thread alone
            torch.cuda.set_stream(_copy_stream(device))
        # torch's pinned allocator reuses a staging buffer only once the copy out of it has finished.
        staging = torch.empty(len(names), len(row_ids), self._shape[1], dtype=tables[0].dtype, pin_memory=is_cuda)
        for table, out in zip(tables, staging, strict=True):
            torch.index_select(table, 0, row_ids, out=out)
        rows = staging.to(device, non_blocking=is_cuda)
        return rows, _copy_stream(device).record_event() if is_cuda else None
