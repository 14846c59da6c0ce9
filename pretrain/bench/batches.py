"""Random batches that read the tables as text does."""

import numpy as np

from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.data.batches import Batch

# About that of FineWeb, in tokens.
DOCUMENT_LENGTH = 700
# With this exponent, 16K tokens from a vocabulary of 32,000 hold about 3,500 distinct IDs, as English text does.
ZIPF_EXPONENT = 1.15


def random_batch(config: RunConfig, layout: Layout, seed: list[int]) -> Batch:
    chances = np.arange(1, config.model.vocab_size + 1) ** -ZIPF_EXPONENT
    shape = (layout.accumulation, layout.micro_batch_size, config.data.seq_len + 1)
    rng, starts = np.random.default_rng(seed), None
    tokens = rng.choice(len(chances), shape, p=chances / chances.sum())
    if config.data.mask_documents:
        starts = rng.random(tokens[..., 1:].shape) < 1 / DOCUMENT_LENGTH
        starts[..., 0] = True
    return Batch(tokens[..., :-1].copy(), tokens[..., 1:].copy(), starts, config.tokens_per_step)
