import numpy as np
import pytest
import torch

from pretrain.model.decoder import LanguageModel
from pretrain.model.layers import Layers
from pretrain.model.spec.table_index import NgramIndex
from tests.support.equations import IDS, logits
from tests.support.reference import ngram_hash
from tests.support.small import VARIANTS, seeded_weights, small_config

RECENT = torch.tensor([[0, -1, -1], [7, 0, -1], [31_999, 7, 0], [2**20, 31_999, 7]])


def test_the_hash_is_pinned():
    """Stored tables depend on these numbers, so they must never change."""
    assert NgramIndex((2, 3), 1_000_003).row_ids(RECENT).tolist() == [
        [38560, 1131890],
        [719901, 1727087],
        [159272, 1362622],
        [621295, 1630102],
    ]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_hash_never_overflows(dtype):
    recent = torch.randint(-1, 2**31 - 1, (200, 8), generator=torch.Generator().manual_seed(0), dtype=dtype)
    wanted = [[ngram_hash(5, tokens[:2]) % 2**28, 2**28 + ngram_hash(6, tokens) % 2**28] for tokens in recent.tolist()]
    assert NgramIndex((2, 8), 2**28, first_seed=5).row_ids(recent).tolist() == wanted


@pytest.mark.parametrize("rows", [2**16, 100_000, 40_009])
def test_neighbouring_ids_collide_no_more_than_by_chance(rows):
    bigrams = torch.cartesian_prod(torch.arange(250), torch.arange(250))
    taken = len(np.unique(NgramIndex((2,), rows).row_ids(bigrams)))
    assert taken == pytest.approx(rows * (1 - (1 - 1 / rows) ** len(bigrams)), rel=0.01)


@pytest.mark.parametrize("settings", [VARIANTS["ngrams"], ["model.memory_gate=key"], ["model.memory_gate=hidden"]])
def test_it_starts_as_ma_does(settings):
    def at_start(overrides):
        arch = small_config(*overrides).model.architecture
        model = LanguageModel(arch, Layers())
        model.load_state_dict(seeded_weights(arch, 1))
        return logits(model, IDS)

    assert torch.equal(at_start(settings), at_start([]))
