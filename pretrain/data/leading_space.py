"""Where a SentencePiece tokenizer puts its leading space.

As a step of the normalizer, it goes before every stretch of text between added tokens, and before those tokens' own
text, so that they no longer match inside a word. Llama's puts it at the start of the text alone. Plain text gets the
same IDs in both forms. Prepared data has the first, whose bytes identify it, and exports have the second.
"""

import json
from typing import Any

SPACE = "▁"
PREPEND = {"type": "Prepend", "prepend": SPACE}
SPELL_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# One Metaspace would not prepend to a text that begins with a space, as SentencePiece does. No plain space is left
# after the normalizer, so the first of these always prepends one, and the second spells it.
AT_THE_START = [
    {"type": "Metaspace", "replacement": " ", "prepend_scheme": "first", "split": False},
    {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "never", "split": False},
]
# A model that strips white space keeps a stretch's first space instead, which then serves as the leading one.
STRIP, STRIP_END = ({"type": "Replace", "pattern": {"Regex": ends}, "content": ""} for ends in (r"\A +| +\z", r" +\z"))
UNLESS_THERE = [{"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}]


def only_at_the_start(definition: bytes) -> bytes:
    """Any other kind of tokenizer is returned as it is."""
    parts = json.loads(definition)
    steps = _steps(parts["normalizer"], "normalizers")
    if steps[-2:] != [PREPEND, SPELL_SPACES]:
        return definition
    normalizers = [STRIP_END if step == STRIP else step for step in steps if step != PREPEND]
    later = [parts["pre_tokenizer"]] if parts["pre_tokenizer"] else []
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [*(UNLESS_THERE if STRIP in steps else AT_THE_START), *later]}
    return _with(definition, normalizers, pre_tokenizer)


def before_every_stretch(definition: bytes) -> bytes:
    """Undoes `only_at_the_start`."""
    parts = json.loads(definition)
    steps, pre_tokenizers = _steps(parts["normalizer"], "normalizers"), _steps(parts["pre_tokenizer"], "pretokenizers")
    added = UNLESS_THERE if STRIP_END in steps else AT_THE_START
    later = pre_tokenizers[len(added) :]
    if steps[-1:] != [SPELL_SPACES] or pre_tokenizers[: len(added)] != added or len(later) > 1:
        return definition
    normalizers = [*(STRIP if step == STRIP_END else step for step in steps[:-1]), PREPEND, SPELL_SPACES]
    return _with(definition, normalizers, later[0] if later else None)


def _steps(stage: dict[str, Any] | None, key: str) -> list[Any]:
    return [] if stage is None else list(stage.get(key, [stage]))


def _with(definition: bytes, normalizers: list[Any], pre_tokenizer: Any) -> bytes:
    """It edits the text, since the library does not write a unigram model's scores back as it read them."""
    parts = json.loads(definition)
    is_compact = all(
        f'"{key}":{_compact(parts[key])}'.encode() in definition for key in ("normalizer", "pre_tokenizer")
    )
    text = definition.decode() if is_compact else _compact(parts)
    stages = {"normalizer": {"type": "Sequence", "normalizers": normalizers}, "pre_tokenizer": pre_tokenizer}
    for key, stage in stages.items():
        text = text.replace(f'"{key}":{_compact(parts[key])}', f'"{key}":{_compact(stage)}', 1)
    return text.encode()


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
