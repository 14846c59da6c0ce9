"""Trains a tokenizer on the sources, and encodes their chunks in many threads."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pretrain.config.schema import DataConfig
from pretrain.data import sentencepiece_models, tokenizer
from pretrain.data.indexed import id_dtype
from pretrain.data.manifest import SPLITS
from pretrain.data.prefetch import prefetch
from pretrain.data.prepare.chat import ChatEncoder
from pretrain.data.prepare.units import Chunk, Unit, sample_texts
from pretrain.data.tokenizer import TokenizerFiles

log = logging.getLogger(__name__)

TOKENIZER_SAMPLE_BYTES = 64 * 2**20

# For each split, a chunk's tokens end to end and its documents' lengths.
Encoded = dict[str, tuple[np.ndarray, np.ndarray]]


def encoder_for(files: TokenizerFiles, settings: Mapping[str, Any]) -> tokenizer.Encoder:
    """`settings` are the manifest's."""
    template = settings.get("chat_template")
    return ChatEncoder(files, template) if template else tokenizer.Encoder(files)


def encode_chunks(
    chunks: Iterator[Chunk], encoder: tokenizer.Encoder, workers: int
) -> Generator[tuple[Chunk, Encoded], None, None]:
    dtype = id_dtype(encoder.vocab_size, encoder.has_marks)

    def encode(chunk: Chunk) -> tuple[Chunk, Encoded]:
        documents = encoder.documents(chunk.texts)
        encoded = {}
        for split in SPLITS:
            chosen = [ids for ids, held in zip(documents, chunk.held_out, strict=True) if held == (split != "train")]
            tokens = np.concatenate([np.zeros(0, np.int32), *chosen]).astype(dtype)
            encoded[split] = tokens, np.array([len(ids) for ids in chosen], np.int32)
        return chunk, encoded

    return prefetch(encode, chunks, workers=workers, depth=2 * workers)


def train_tokenizer(units: Sequence[Unit], data: DataConfig) -> TokenizerFiles:
    assert data.train_tokenizer
    log.info("Training a tokenizer with a vocabulary size of %s.", f"{data.train_tokenizer:,}")
    model = sentencepiece_models.train(sample_texts(units, data, TOKENIZER_SAMPLE_BYTES), data.train_tokenizer)
    return tokenizer.from_sentencepiece(model, "The trained tokenizer")
