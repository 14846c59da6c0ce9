"""Random tokens that read the tables as text does."""

from pathlib import Path
from typing import Any

import numpy as np

from pretrain.config.layout import Layout
from pretrain.config.load import with_changes
from pretrain.config.schema import RunConfig
from pretrain.data.batches import Batch
from pretrain.data.indexed import ShardWriter

# About that of FineWeb, in tokens.
DOCUMENT_LENGTH = 700
# With this exponent, 16K tokens from a vocabulary of 32,000 hold about 3,500 distinct IDs, as English text does.
ZIPF_EXPONENT = 1.15


def _random_tokens(config: RunConfig, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    chances = np.arange(1, config.model.vocab_size + 1) ** -ZIPF_EXPONENT
    return rng.choice(len(chances), shape, p=chances / chances.sum())


def random_batch(config: RunConfig, layout: Layout, seed: list[int]) -> Batch:
    rng, starts = np.random.default_rng(seed), None
    tokens = _random_tokens(config, (layout.accumulation, layout.micro_batch_size, config.data.seq_len + 1), rng)
    if config.data.mask_documents:
        starts = rng.random(tokens[..., 1:].shape) < 1 / DOCUMENT_LENGTH
        starts[..., 0] = True
    return Batch(tokens[..., :-1].copy(), tokens[..., 1:].copy(), starts, config.tokens_per_step)


def on_random_corpus(config: RunConfig, folder: Path, steps: int) -> RunConfig:
    """Writes tokens for that many steps into `folder`, and gives the config that trains on them without validating."""
    rng, count = np.random.default_rng(0), steps * config.tokens_per_step + 1
    for split, size in (("train", count), ("validation", config.data.seq_len + 1)):
        starts = np.flatnonzero(rng.random(size - 1) < 1 / DOCUMENT_LENGTH) + 1
        (folder / split).mkdir(parents=True)
        writer = ShardWriter(folder / split / "random", folder, np.dtype(np.int32))
        writer.add(_random_tokens(config, (size,), rng).astype(np.int32), np.diff([0, *starts, size]))
        writer.publish()
    data: dict[str, Any] = {
        "data.path": folder,
        "data.tokenizer": None,
        "data.train_tokenizer": None,
        "data.phases": [],
        # These tokens have no text.
        "model.merge_tokens": False,
    }
    return with_changes(config, data | {"validation.every_steps": 0, "validation.test_split": False})
