"""`pretrain inspect`: what a model's memory contributes on some text. docs/how-to/evaluate.md gives the methods."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.common.errors import UserError
from pretrain.common.files import text_bytes
from pretrain.common.progress import Progress
from pretrain.common.provenance import digest
from pretrain.config.schema import DataConfig
from pretrain.data.prepare import documents
from pretrain.data.prepare.documents import Segment
from pretrain.evaluation import memory_probes
from pretrain.evaluation.evaluated_model import load_for_evaluation, outputs_for, result_about, write_result
from pretrain.evaluation.inspection_page import inspection_page
from pretrain.evaluation.user_text import Window, document_ids, segments_of, token_losses, window_size, windows
from pretrain.hf.load import Loaded
from pretrain.model.decoder import Decoder

# Frequencies are counted on more text than is scored, because counting is cheap.
COUNTED_CHARACTERS = 4_000_000
PASSAGE_TOKENS = 400
# Rows are compared only among the text's most frequent tokens, since a rare token's may be as it was initialised.
COMPARED_TOKENS, NEAREST_PAIRS = 2000, 12


class Sample(NamedTuple):
    windows: list[Window]
    counts: Counter[int]
    first_text: str
    # How many of its tokens are scored.
    first_tokens: int


def inspect_memory(
    name: str, data: DataConfig, out: Path, *, baseline: str | None, tokens: int, context: int | None, dtype: str | None
) -> Path:
    """Writes inspect.html and inspect.json, and returns the first."""
    outputs = outputs_for(out, "inspect")
    segments = [segments_of(data, source, out) for source in data.source]
    loaded = load_for_evaluation(name, out, dtype)
    decoder = loaded.model.base_model
    if not (isinstance(decoder, Decoder) and decoder.arch.has_tables):
        raise UserError(f"{name} has no tables to inspect. It can serve as --baseline for a model that has.")
    context, other = window_size(loaded, context), _baseline(baseline, loaded, out, dtype)
    (other or loaded).require_positions(context)
    sample, layers = _sample(segments, data, loaded, context, tokens), memory_probes.layers_with_tables(decoder)
    with Progress("inspecting", len(sample.windows) * (len(layers) + 2 + bool(other)), "window") as progress:

        def losses(model: Loaded, removed: Sequence[int] = ()) -> Tensor:
            with memory_probes.without_memory(decoder, removed):
                return torch.cat(list(_losses(model, sample.windows, progress)))

        with memory_probes.measuring_shares(decoder) as shares:
            whole = losses(loaded)
        if not whole.isfinite().all():
            raise UserError(f"The loss of {name} is not finite. Try --dtype fp32, or an earlier checkpoint.")
        without = {layer: losses(loaded, [layer]).mean().item() for layer in layers}
        without_any = losses(loaded, layers)
        compared = losses(other) if other else without_any
    content = {
        "settings": {
            "context": context,
            "tokens": tokens,
            "text_field": data.text_field,
            "split_text": data.split_text,
        },
        "tokens": len(whole),
        "counted_tokens": sample.counts.total(),
        "loss": whole.mean().item(),
        "loss_without_memory": without_any.mean().item(),
        "baseline": baseline,
        "baseline_loss": compared.mean().item(),
        "memory_target": decoder.arch.memory_target,
        "layers": [{"layer": own, "shares": shares.get(own), "loss_without": without[own]} for own in layers],
        "gain_by_frequency": _gain_by_frequency(sample, compared - whole),
        "nearest": _nearest(loaded, decoder, sample.counts),
        "passage": _passage(loaded, sample.first_text, (without_any - whole)[: sample.first_tokens].tolist()),
    }
    result = result_about(name, loaded, content, digest(sample.windows))
    write_result(outputs, result, {"inspect.html": text_bytes(inspection_page(result))})
    return out / "inspect.html"


def _baseline(name: str | None, loaded: Loaded, out: Path, dtype: str | None) -> Loaded | None:
    other = load_for_evaluation(name, out / "baseline", dtype) if name else None
    if other and other.tokenizer.get_vocab() != loaded.tokenizer.get_vocab():
        raise UserError(f"The baseline {name} has another tokenizer, so its losses cannot be compared token by token.")
    return other


def _sample(
    segments: Sequence[Sequence[Segment]], data: DataConfig, loaded: Loaded, context: int, tokens: int
) -> Sample:
    """Each source gives an equal share, from its start."""
    chosen, counts, texts = list[Window](), Counter[int](), list[tuple[str, int]]()
    for of_source in segments:
        to_score, to_count = -(-tokens // len(segments)), max(COUNTED_CHARACTERS, 16 * tokens) // len(segments)
        for document in (
            document for segment in of_source for document in documents.read(segment, data) if document.text
        ):
            text = document.text.decode()[:to_count]
            ids = document_ids(loaded, text)
            counts.update(ids[1:])
            chosen += windows(ids[: to_score + 1], context)
            texts += [(text, min(len(ids) - 1, to_score))] if not texts and len(ids) > 1 else []
            to_score, to_count = max(to_score - len(ids) + 1, 0), to_count - len(text)
            if not to_count:
                break
    if not chosen:
        raise UserError("The model's tokenizer finds no tokens in this text.")
    return Sample(chosen, counts, *texts[0])


def _losses(loaded: Loaded, all_windows: Sequence[Window], progress: Progress) -> Iterator[Tensor]:
    for window in all_windows:
        yield from (losses for _, losses in token_losses(loaded, [window]))
        progress.reach(progress.done + 1)


def _gain_by_frequency(sample: Sample, gains: Tensor) -> dict[str, list[dict[str, Any]]]:
    """By the power of four below a token's count. A document's first token reads no token of the text."""
    predicted = [token for window in sample.windows for token in window.ids[-window.scored :]]
    read = [token for window in sample.windows for token in window.ids[-window.scored - 1 : -1]]
    found = {}
    for kind, ids in (("predicted", predicted), ("read", read)):
        ranges = torch.tensor([(sample.counts[token].bit_length() + 1) // 2 - 1 for token in ids])
        groups = {power: gains[ranges == power] for power in sorted(set(ranges.tolist()) - {-1})}
        found[kind] = [
            {
                "counts": [4**power, 4 ** (power + 1) - 1],
                "tokens": len(members),
                "gain": members.mean().item(),
                "standard_error": members.std().item() / len(members) ** 0.5 if len(members) > 1 else None,
            }
            for power, members in groups.items()
        ]
    return found


def _nearest(loaded: Loaded, decoder: Decoder, counts: Counter[int]) -> dict[str, list[dict[str, Any]]]:
    """In the first, the middle and the last of the tables that have a row for each token."""
    names = [name for tables in decoder.arch.table_sets if not tables.is_hashed for name in tables.module_names]
    ids = [token for token, _ in counts.most_common(COMPARED_TOKENS)]
    return {
        name: [
            {"tokens": loaded.tokenizer.convert_ids_to_tokens([one, other]), "similarity": similarity}
            for one, other, similarity in memory_probes.nearest_rows(decoder, name, ids, NEAREST_PAIRS)
        ]
        for name in ([names[0], names[len(names) // 2], names[-1]] if names else ())
    }


def _passage(loaded: Loaded, text: str, gains: Sequence[float]) -> list[dict[str, Any]]:
    """Pieces of the text itself. A character that takes several tokens gets the sum of their gains."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    offsets = loaded.tokenizer(text, return_offsets_mapping=True, **options)["offset_mapping"]
    pieces, start = list[dict[str, Any]](), 0
    for (_, stop), gain in itertools.islice(zip(offsets, gains, strict=False), PASSAGE_TOKENS):
        if stop > start or not pieces:
            pieces.append({"text": text[start:stop], "gain": 0.0})
        pieces[-1]["gain"] += gain
        start = max(start, stop)
    return pieces
