"""`pretrain loss`: a model's loss and bits per byte on the user's own text."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrain.common.errors import UserError
from pretrain.common.progress import Progress
from pretrain.config.schema import DataConfig
from pretrain.data.prepare import documents
from pretrain.data.prepare.documents import Segment
from pretrain.evaluation.evaluated_model import load_for_evaluation, outputs_for, result_about, write_result
from pretrain.evaluation.user_text import Window, document_ids, segments_of, token_losses, window_size, windows
from pretrain.hf.load import Loaded

POSITION_RANGES = 16


@dataclass
class Totals:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0
    nats: float = 0.0

    def figures(self) -> dict[str, Any]:
        counts = {"documents": self.documents, "bytes": self.bytes, "tokens": self.tokens}
        return {"loss": self.nats / self.tokens, "bits_per_byte": self.nats / self.bytes / math.log(2), **counts}


class PositionTotals:
    """The loss by how far into its window a token is predicted, in equal ranges of positions."""

    def __init__(self, context: int) -> None:
        self._context, self._width = context, -(-context // POSITION_RANGES)
        self._nats, self._tokens = torch.zeros(2, POSITION_RANGES, dtype=torch.float64)

    def add(self, first: int, losses: Tensor) -> None:
        ranges = torch.arange(first, first + len(losses)) // self._width
        self._nats.index_add_(0, ranges, losses)
        self._tokens.index_add_(0, ranges, torch.ones_like(losses))

    def figures(self) -> list[dict[str, float]]:
        starts = range(0, self._context, self._width)
        return [
            {
                "start": start,
                "stop": min(start + self._width, self._context),
                "loss": nats / count,
                "tokens": int(count),
            }
            for start, nats, count in zip(starts, self._nats.tolist(), self._tokens.tolist(), strict=False)
            if count
        ]


def score_text(
    name: str,
    data: DataConfig,
    out: Path,
    *,
    context: int | None,
    limit: int | None,
    batch_size: int,
    dtype: str | None,
) -> dict[str, Any]:
    """Writes loss.json. `limit` is a number of documents from each source."""
    outputs = outputs_for(out, "loss")
    segments = {source: segments_of(data, source, out) for source in data.source}
    loaded = load_for_evaluation(name, out, dtype)
    context = window_size(loaded, context)
    totals, scored = {source: Totals() for source in segments}, hashlib.sha256()
    positions = PositionTotals(context)
    with Progress(
        "scoring", sum(segment.size for of_source in segments.values() for segment in of_source), "B"
    ) as progress:
        for source, of_source in segments.items():
            texts = itertools.islice(_texts(of_source, data, progress, scored.update), limit)
            pending = _windows_of(texts, loaded, context, totals[source])
            while batch := list(itertools.islice(pending, batch_size)):
                for first, losses in token_losses(loaded, batch):
                    totals[source].nats += losses.sum().item()
                    positions.add(first, losses)
            if not totals[source].tokens:
                raise UserError(f"The tokenizer of {name} finds no tokens in {source}.")
    overall = Totals(**{key: sum(vars(total)[key] for total in totals.values()) for key in vars(Totals())})
    if not math.isfinite(overall.nats):
        raise UserError(f"The loss of {name} is not finite. Try --dtype fp32, or an earlier checkpoint.")
    settings = {"context": context, "limit": limit, "text_field": data.text_field, "split_text": data.split_text}
    by_source = {source: total.figures() for source, total in totals.items()}
    content = overall.figures() | {"sources": by_source, "positions": positions.figures(), "settings": settings}
    result = result_about(name, loaded, content, scored.hexdigest())
    write_result(outputs, result)
    return result


def _texts(
    segments: Sequence[Segment], data: DataConfig, progress: Progress, note: Callable[[bytes], None]
) -> Iterator[bytes]:
    for segment in segments:
        start = progress.done
        for text, read in documents.read(segment, data):
            if text:
                note(hashlib.sha256(text).digest())
                yield text
            progress.reach(start + read)


def _windows_of(texts: Iterable[bytes], loaded: Loaded, context: int, totals: Totals) -> Iterator[Window]:
    for text in texts:
        ids = document_ids(loaded, text.decode())
        totals.documents += 1
        totals.bytes += len(text)
        totals.tokens += len(ids) - 1
        yield from windows(ids, context)
