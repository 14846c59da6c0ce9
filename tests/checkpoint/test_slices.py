import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain.checkpoint.slices import slices_of


@given(shape=st.lists(st.integers(1, 7), min_size=1, max_size=4), padding=st.integers(0, 3), ranks=st.integers(1, 8))
def test_flat_shards_cover_a_tensor_of_any_rank_once_and_leave_out_its_padding(shape, padding, ranks):
    padded = (shape[0] + padding, *shape[1:])
    share = math.ceil(math.prod(padded) / ranks)
    flat, rebuilt = torch.arange(1.0, share * ranks + 1), torch.zeros(shape)
    for rank, shard in enumerate(flat.split(share)):
        for part in slices_of("w", shard, rank * share, padded, (0,) * len(shape), tuple(shape)):
            rebuilt[part.box] += part.values
    assert torch.equal(rebuilt.flatten(), flat[: math.prod(shape)])
