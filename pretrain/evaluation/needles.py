"""RULER's single-needle prompts, made by lm-eval's generator from a seed and any haystack."""

import bisect
import io
import random
import re
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.common.errors import UserError
from pretrain.config.schema import DataConfig
from pretrain.data import hub
from pretrain.data.prepare import documents
from pretrain.evaluation.text_digests import haystack_files, haystack_path

GENERATED_TOKENS = 128
MAX_HAYSTACK_WORDS = 2_000_000
# Each task's kind of haystack and of value.
TASKS = {
    "niah_single_1": ("repeat", "numbers"),
    "niah_single_2": ("essay", "numbers"),
    "niah_single_3": ("essay", "uuids"),
}


class Needles(NamedTuple):
    lengths: tuple[int, ...]
    samples: int
    fill: str
    seed: int


def haystack_words(haystack: Path | None, data: Path | None) -> list[str]:
    if (path := haystack_path(haystack, data)) is None:
        from lm_eval.tasks.ruler.prepare_niah import get_haystack

        hub.require_network(
            "RULER's haystack", "pretrain fetch --config CONFIG (then add --data data/eval to this command)"
        )
        try:
            return list(get_haystack("essay"))
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"RULER's essays could not be downloaded ({str(error)[:200]}). Use --haystack FILE."
            ) from None
    if not path.exists():
        raise UserError(
            f"There is no haystack at {path}. Download RULER's with `pretrain fetch --config ma_tiny`, or give another "
            "text with "
            "--haystack."
        )
    settings, words = DataConfig(path="unused"), list[str]()
    segments = (segment for file in haystack_files(path) for segment in documents.segments_of(file, 2**30))
    for document in (document for segment in segments for document in documents.read(segment, settings)):
        words += document.text.decode().split()
        if len(words) > MAX_HAYSTACK_WORDS:
            break
    return words


def prompts(task: str, length: int, needles: Needles, words: list[str], tokenizer: Any) -> list[dict[str, Any]]:
    from lm_eval.tasks.ruler import niah_utils, prepare_niah

    kind, value = TASKS[task]
    haystack = words if kind == "essay" else prepare_niah.get_haystack(kind)
    if kind == "essay" and len(tokenizer(" ".join(words[:length])).input_ids) < length - GENERATED_TOKENS:
        raise UserError(f"The haystack's {len(words):,} words are too few for {length:,} tokens. Use a longer text.")
    options = {"type_haystack": kind, "type_needle_k": "words", "type_needle_v": value, "template": niah_utils.TEMPLATE}
    # RULER draws its needles from the global generator.
    random.seed(f"{needles.seed}/{task}/{length}")
    try:
        if needles.fill == "exact":
            docs = [_filled(haystack, length, options, tokenizer) for _ in range(needles.samples)]
        else:
            with redirect_stderr(io.StringIO()):  # a progress bar for each cell of the table
                docs = prepare_niah.generate_samples(
                    haystack, tokenizer, max_seq_length=length, num_samples=needles.samples, **options
                )
    except ValueError:
        raise UserError(
            f"A length of {length} tokens is too short for a needle, the question and {GENERATED_TOKENS} generated "
            "tokens."
        ) from None
    return [doc | {"tokens": _tokens(doc, tokenizer), "depth": _depth(doc)} for doc in docs]


def _filled(haystack: Any, length: int, options: dict[str, str], tokenizer: Any) -> dict[str, Any]:
    """The longest haystack that fits, to a word, or to one of the repeated lines."""
    from lm_eval.tasks.ruler.prepare_niah import generate_input_output

    seed = random.getrandbits(64)

    def with_size(size: int) -> dict[str, Any]:
        random.seed(seed)
        text, answers, query = generate_input_output(size, haystack, num_needle_k=1, num_needle_v=1, **options)
        prefix = f"The special magic {options['type_needle_v'][:-1]} for {query} mentioned in the provided text is"
        return {"input": text, "outputs": answers, "max_length": length, "gen_prefix": prefix}

    sizes = range(1, length if options["type_haystack"] == "essay" else length // 10 + 2)
    size = bisect.bisect(sizes, length - GENERATED_TOKENS, key=lambda size: _tokens(with_size(size), tokenizer))
    if not size:
        raise ValueError
    return with_size(size)


def _tokens(doc: dict[str, Any], tokenizer: Any) -> int:
    return len(tokenizer(f"{doc['input']} {doc['gen_prefix']}", verbose=False).input_ids)


def _depth(doc: dict[str, Any]) -> float:
    """The share of the haystack's characters that come before the needle."""
    context = doc["input"].split("\n", 1)[1].rsplit("\n", 1)[0]
    before, after = re.split(
        rf"One of the special magic \w+ for [^:]*: {re.escape(doc['outputs'][0])}\.", context, maxsplit=1
    )
    return len(before) / max(len(before) + len(after), 1)
