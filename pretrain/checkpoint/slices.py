"""A rank's state as rectangles of whole tensors, which is what makes a checkpoint independent of the layout."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from pretrain.checkpoint.blocks import row_blocks

KINDS = ("weights", "exp_avg", "exp_avg_sq")


class TensorSlice(NamedTuple):
    key: str
    whole: tuple[int, ...]
    offset: tuple[int, ...]
    values: Tensor
    # If training goes on changing `values`, this gives them as they are to be saved.
    read: Callable[[], Tensor] | None = None

    @property
    def box(self) -> tuple[slice, ...]:
        """Where it lies in the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.values.shape, strict=True))


def in_blocks(part: TensorSlice) -> Iterator[TensorSlice]:
    for rows in row_blocks(part.values.shape):
        yield part._replace(offset=(part.offset[0] + rows.start, *part.offset[1:]), values=part.values[rows])


def slices_of(
    key: str, flat: Tensor, start: int, local: tuple[int, ...], offset: tuple[int, ...], whole: tuple[int, ...]
) -> Iterator[TensorSlice]:
    """Views of `flat` without its padding. It is the range from `start` of a flattened `local` block of `whole`.

    A flat range of a matrix is at most three rectangles: the end of a row, whole rows, and the start of a row. Each
    further axis adds two.
    """
    strides = [math.prod(local[axis + 1 :]) for axis in range(len(local))]
    real_rows = min(local[0], whole[0] - offset[0])
    position, stop = start, min(start + len(flat), real_rows * strides[0])
    while position < stop:
        corner = [position // stride % size for stride, size in zip(strides, local, strict=True)]
        # The outermost axis along which whole steps fit.
        axis = next(n for n, stride in enumerate(strides) if position % stride == 0 and position + stride <= stop)
        steps = min((stop - position) // strides[axis], local[axis] - corner[axis])
        shape = (*[1] * axis, steps, *local[axis + 1 :])
        values = flat[position - start : position - start + math.prod(shape)].view(shape)
        yield TensorSlice(key, whole, tuple(a + b for a, b in zip(offset, corner, strict=True)), values)
        position += values.numel()
