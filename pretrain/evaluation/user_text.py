"""The user's own text, as windows of tokens, and a model's loss on each token."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pretrain.common.errors import UserError
from pretrain.common.ownership import SET_ASIDE
from pretrain.config.schema import DataConfig
from pretrain.data.prepare import documents, sources
from pretrain.data.prepare.documents import Segment
from pretrain.data.prepare.units import SHARD_BYTES
from pretrain.evaluation.evaluated_model import OWN_EXPORT
from pretrain.hf.load import Loaded

# Unless the user asks for more. A model's own limit may be far more than its logits leave memory for.
DEFAULT_MAX_CONTEXT = 2048
# What our commands leave in their output directory, which may lie among the sources.
RESULTS = (
    "loss.json",
    "inspect.json",
    "inspect.html",
    OWN_EXPORT,
    SET_ASIDE,
    f"baseline/{OWN_EXPORT}",
    f"baseline/{SET_ASIDE}",
)


class Window(NamedTuple):
    """One forward pass reads all of `ids` but the last, and predicts the last `scored` of them."""

    ids: Sequence[int]
    scored: int


def windows(ids: Sequence[int], context: int) -> Iterator[Window]:
    """Every token after the first is predicted once. A short last window reaches back, as lm-eval's does."""
    for start in range(1, len(ids), context):
        stop = min(start + context, len(ids))
        yield Window(ids[max(stop - context - 1, 0) : stop], stop - start)


def segments_of(data: DataConfig, source: str, out: Path) -> list[Segment]:
    """It reads the first document, so that a mistake shows before the model loads."""
    files = sources.resolve(data.model_copy(update={"source": [source], "path": None}), for_training=False).files
    results = [(out / name).resolve() for name in RESULTS]
    files = [file for file in files if not any(map(file.path.resolve().is_relative_to, results))]
    segments = [segment for file in files for segment in documents.segments_of(file, SHARD_BYTES)]
    if not any(document.text for segment in segments for document in documents.read(segment, data)):
        raise UserError(f"{source} has no text to score.")
    return segments


def window_size(loaded: Loaded, wanted: int | None) -> int:
    context = wanted or min(loaded.context or DEFAULT_MAX_CONTEXT, DEFAULT_MAX_CONTEXT)
    loaded.require_positions(context)
    return context


def document_ids(loaded: Loaded, text: str) -> list[int]:
    """After the token that begins a document."""
    tokenizer = loaded.tokenizer
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if first is None:
        raise UserError(
            f"The tokenizer of {loaded.folder} has neither a BOS nor an EOS token to begin a document with."
        )
    return [first, *tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)]


@torch.no_grad()
def token_losses(loaded: Loaded, batch: Sequence[Window]) -> Iterator[tuple[int, Tensor]]:
    """For each window, the first position that is scored, and the losses from there."""
    rows = [torch.tensor(window.ids, device=loaded.model.device) for window in batch]
    # Padding comes last, where causal attention never sees it.
    inputs = torch.nn.utils.rnn.pad_sequence([row[:-1] for row in rows], batch_first=True)
    for logits, row, (_, scored) in zip(
        loaded.model(input_ids=inputs, use_cache=False).logits, rows, batch, strict=True
    ):
        first = len(row) - 1 - scored
        losses = torch.nn.functional.cross_entropy(
            logits[first : len(row) - 1].float(), row[-scored:], reduction="none"
        )
        yield first, losses.cpu().double()
