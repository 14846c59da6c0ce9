import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain.checkpoint.slices import slices_of


@given(rows=st.integers(1, 9), width=st.integers(1, 7), padding=st.integers(0, 3), ranks=st.integers(1, 8))
def test_flat_shards_cover_a_tensor_once_and_leave_out_its_padding(rows, width, padding, ranks):
    share = math.ceil((rows + padding) * width / ranks)
    flat, rebuilt = torch.arange(1.0, share * ranks + 1), torch.zeros(rows, width)
    for rank, shard in enumerate(flat.split(share)):
        for part in slices_of("w", shard, rank * share, (rows + padding, width), (0, 0), (rows, width)):
            (top, left), (height, span) = part.offset, part.values.shape
            rebuilt[top : top + height, left : left + span] += part.values
    assert torch.equal(rebuilt.flatten(), flat[: rows * width])
