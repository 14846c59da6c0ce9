"""Writes a safetensors file a few rows at a time. The library's own writer needs every tensor whole in memory."""

import json
import math
from collections.abc import Mapping
from typing import BinaryIO

import torch
from torch import Tensor

DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "U8"}


class TensorFile:
    def __init__(self, file: BinaryIO, tensors: Mapping[str, tuple[tuple[int, ...], torch.dtype]]) -> None:
        """`tensors` has each one's shape and dtype."""
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._file, self._starts, end = file, dict[str, int](), 0
        # The widest dtypes go first, so that every tensor is aligned for memory-mapping.
        for name, (shape, dtype) in sorted(tensors.items(), key=lambda item: -item[1][1].itemsize):
            self._starts[name], end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [self._starts[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._data_start = file.write(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, first_row: int, rows: Tensor) -> None:
        self._file.seek(self._data_start + self._starts[name] + first_row * rows[0].nbytes)
        self._file.write(rows.contiguous().view(torch.uint8).numpy().data)
