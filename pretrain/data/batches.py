"""Packed sequences, and one rank's part of a global batch."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.common.errors import UserError
from pretrain.config.layout import Layout
from pretrain.data.corpus import Span, TokenStream
from pretrain.data.indexed import unmarked
from pretrain.data.order import Order

# Targets that are no real tokens, and real ones that are not learnt, such as a user's in a conversation.
MASKED, UNLEARNT = -100, -1


@dataclass(frozen=True)
class Batch:
    """One rank's part of a step. Arrays are [micro-batches, sequences, tokens]."""

    input_ids: np.ndarray
    targets: np.ndarray
    # True at the first token of a document; None where documents may see each other.
    document_starts: np.ndarray | None
    # The number of real tokens over all ranks.
    global_tokens: int
    # For each sequence, the number of its corpus in the blend.
    sources: np.ndarray | None = None
    # Whether any rank's targets may be UNLEARNT.
    has_unlearnt: bool = False


def sequences_in(stream: TokenStream, seq_len: int) -> int:
    """Neighbours overlap by one token, so that every token is a target once."""
    return max(len(stream) - 1, 0) // seq_len


def check_ids(span: Span, vocab_size: int) -> np.ndarray:
    """Returns them as they are stored."""
    stored = span.shard.read(span.start, span.stop)
    tokens = unmarked(stored) if span.shard.has_marks else stored
    if tokens.max() >= vocab_size or tokens.min() < 0:
        offset = int(np.argmax((tokens >= vocab_size) | (tokens < 0)))
        raise UserError(
            f"{span.shard.path} has token ID {tokens[offset]} at position {span.start + offset:,}, but "
            f"model.vocab_size is {vocab_size}. If the data's tokenizer has a larger vocabulary, raise "
            "model.vocab_size. Otherwise the file is damaged."
        )
    return stored


class Loader:
    def __init__(
        self,
        streams: Sequence[TokenStream],
        weights: Sequence[float],
        *,
        seq_len: int,
        vocab_size: int,
        seed: int,
        mask_documents: bool = False,
    ) -> None:
        self._streams, self._seq_len, self._vocab_size = streams, seq_len, vocab_size
        self._mask_documents = mask_documents
        self._has_marks = any(span.shard.has_marks for stream in streams for span in stream.spans)
        self.sizes = [sequences_in(stream, seq_len) for stream in streams]
        self.order = Order(self.sizes, weights, seed)

    def batch(self, position: int, size: int, layout: Layout, data_rank: int) -> Batch:
        """This rank's part of the `size` sequences from `position`, padded with fully masked sequences.

        Ranks that share sequences all get them whole.
        """
        length = self._seq_len
        own = np.array_split(np.arange(position, position + size), layout.batch_shares)[data_rank // layout.context]
        shape = (layout.accumulation, layout.micro_batch_size, length)
        tokens = np.zeros((shape[0] * shape[1], length + 1), np.int64)
        starts = np.zeros((len(tokens), length), bool)
        starts[:, 0] = True
        corpora, sequences = self.order.at(own)
        for row, (corpus, sequence) in enumerate(zip(corpora, sequences, strict=True)):
            stream, first = self._streams[corpus], int(sequence) * length
            spans = stream.cut(first, first + length + 1)
            np.concatenate([check_ids(span, self._vocab_size) for span in spans], out=tokens[row])
            if self._mask_documents:
                starts[row, stream.document_starts(first, first + length)] = True
        targets = tokens[:, 1:].clip(min=UNLEARNT)
        tokens = unmarked(tokens) if self._has_marks else tokens
        targets[len(own) :] = MASKED
        marked = starts.reshape(shape) if self._mask_documents else None
        sources = np.pad(corpora, (0, len(tokens) - len(own))).reshape(shape[:2])
        return Batch(
            tokens[:, :-1].reshape(shape), targets.reshape(shape), marked, size * length, sources, self._has_marks
        )

    def distinct_sequences(self, wanted: int) -> int:
        """How many of the first `wanted` sequences come before any is repeated."""
        return bisect.bisect(range(1, wanted + 1), False, key=lambda n: any(self.order.taken(n) > self.sizes))
