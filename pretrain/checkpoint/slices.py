"""A rank's state as rectangles of whole tensors, which is what makes a checkpoint independent of the layout."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from pretrain.checkpoint.blocks import row_blocks

KINDS = ("weights", "exp_avg", "exp_avg_sq")


class TensorSlice(NamedTuple):
    key: str
    whole: tuple[int, ...]
    offset: tuple[int, ...]
    values: Tensor


def in_blocks(part: TensorSlice) -> Iterator[TensorSlice]:
    for rows in row_blocks(part.values.shape):
        yield part._replace(offset=(part.offset[0] + rows.start, *part.offset[1:]), values=part.values[rows])


def slices_of(
    key: str, flat: Tensor, start: int, local: tuple[int, ...], offset: tuple[int, ...], whole: tuple[int, ...]
) -> Iterator[TensorSlice]:
    """Views of `flat` without its padding. It is the range from `start` of a flattened `local` block of `whole`.

    A flat range of a matrix is at most three rectangles: the end of a row, whole rows, and the start of a row.
    """
    width = math.prod(local[1:])
    real_rows = min(local[0], whole[0] - offset[0])
    position, stop = start, min(start + len(flat), real_rows * width)
    while position < stop:
        row, column = divmod(position, width)
        rows = (stop - position) // width if column == 0 else 0
        shape = (rows, width) if rows else (1, min(width - column, stop - position))
        values = flat[position - start : position - start + math.prod(shape)].view(shape[: len(local)])
        yield TensorSlice(key, whole, tuple(a + b for a, b in zip(offset, (row, column), strict=False)), values)
        position += values.numel()
