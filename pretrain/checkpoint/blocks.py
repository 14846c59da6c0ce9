"""Saving, loading and exporting go through a tensor in blocks of whole rows, so that none needs room for a table."""

import math
from collections.abc import Iterator, Sequence

# In elements.
BLOCK = 2**22


def row_blocks(shape: Sequence[int]) -> Iterator[slice]:
    step = max(BLOCK // math.prod(shape[1:]), 1)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
