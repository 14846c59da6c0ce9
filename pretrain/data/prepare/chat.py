"""Turns conversations into tokens through a chat template, and marks those that are not the assistant's."""

import itertools
import json
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from pretrain.common.errors import UserError, not_utf8
from pretrain.common.files import user_path
from pretrain.common.json_files import read_json
from pretrain.config.schema import DataConfig
from pretrain.data import hub, tokenizer
from pretrain.data.manifest import MANIFEST, read_manifest
from pretrain.data.tokenizer import Encoder, TokenizerFiles

# The value of data.chat_template that stands for the tokenizer's own, or PLAIN if it has none.
TOKENIZERS = "tokenizer"
PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n"
    "{{ message.content }}{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
MAX_TEMPLATE_BYTES = 2**20
# Some templates write the date, and a source must give the same tokens on any day.
TEMPLATES_DATE = datetime(2025, 1, 1, tzinfo=UTC)
# Unicode keeps these for a program's own use. One hides a special token that a message spells out, and the other
# brackets the stand-in for a template's.
HIDING, BRACKET = "\ufdd0", "\ufdd1"


def chat_template(data: DataConfig) -> str:
    if data.chat_template != TOKENIZERS:
        if not (file := user_path(data.chat_template or "")).is_file():
            raise UserError(f"There is no chat template {file}.")
        return _read(file)
    if not data.tokenizer:
        return PLAIN
    path = user_path(data.tokenizer)
    if not path.exists():
        path = hub.snapshot(data.tokenizer, [*hub.TOKENIZER_FILES, *hub.TEMPLATE_FILES], "tokenizer*", "tokenizer")
    folder = tokenizer.folder_in(path) if path.is_dir() else path.parent
    if (folder.parent / MANIFEST).is_file() and folder.name == "tokenizer":
        return _of_prepared_data(folder.parent)
    if (folder / "chat_template.jinja").is_file():
        return _read(folder / "chat_template.jinja")
    own = (
        read_json(folder / tokenizer.SETTINGS).get("chat_template") if (folder / tokenizer.SETTINGS).is_file() else None
    )
    if isinstance(own, list):
        own = next((entry["template"] for entry in own if entry["name"] == "default"), None)
    return own or PLAIN


def _of_prepared_data(folder: Path) -> str:
    """Only conversations record their template, and a SentencePiece model has none."""
    if template := read_manifest(folder)["settings"].get("chat_template"):
        return str(template)
    if (folder / "tokenizer" / tokenizer.SENTENCEPIECE).is_file():
        return PLAIN
    raise UserError(
        f"{folder} does not keep the chat template of its tokenizer, if that had one. Give --tokenizer the one that it "
        "was prepared with, or add --chat-template."
    )


def _read(file: Path) -> str:
    if file.stat().st_size > MAX_TEMPLATE_BYTES:
        raise UserError(f"{file} is over the limit of {MAX_TEMPLATE_BYTES >> 20} MiB for a chat template.")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(file, error) from None


def _without_clock(template: str) -> str:
    """transformers passes no functions to a template, so the date takes the place of each call."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    dated = re.sub(call, lambda found: found[1] + TEMPLATES_DATE.strftime(found[2]) + found[1], template)
    if re.search(r"strftime_now\s*\(", dated):
        raise UserError("The chat template reads the clock. Give --chat-template a copy that has a fixed date.")
    return dated


class ChatEncoder(Encoder):
    """It gives the IDs that an export's `apply_chat_template` does, except that what a message spells stays text."""

    has_marks = True

    def __init__(self, files: TokenizerFiles, template: str) -> None:
        super().__init__(files)
        self._template, self._has_tags = (
            _without_clock(template),
            bool(re.search(r"\{%-?\s*generation\s*-?%\}", template)),
        )
        self._roles = {
            key: value for key, value in tokenizer.settings_of(files).items() if key.endswith("_token") and value
        }
        self._chat = Tokenizer.from_str(tokenizer.for_export(files)[tokenizer.DEFINITION].decode())
        self._chat.encode_special_tokens = True
        specials = {id_: token for id_, token in self._chat.get_added_tokens_decoder().items() if token.special}
        self._stand_ins = {token.content: f"{BRACKET}{id_}{BRACKET}" for id_, token in specials.items()}
        self._chat.add_tokens(
            [
                AddedToken(self._stand_ins[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in specials.values()
            ]
        )
        self._real_ids = np.arange(max(self._chat.get_vocab().values()) + 1, dtype=np.int32)
        for id_, token in specials.items():
            self._real_ids[self._chat.token_to_id(self._stand_ins[token.content])] = id_
        self._special = re.compile("|".join(map(re.escape, sorted(self._stand_ins, key=len, reverse=True))))

    def documents(self, texts: list[bytes]) -> list[np.ndarray]:
        return [self._document(self._hidden(json.loads(text))) for text in texts]

    def _document(self, messages: list[dict[str, Any]]) -> np.ndarray:
        text, answers = self._rendered(messages)
        answers = answers if self._has_tags else self._answers_in(text, messages)
        if not any(start < stop for start, stop in answers):
            raise UserError(f"The chat template leaves out the answers of {_opening(messages)}.")
        # The pieces are the assistant's and the others' in turn.
        edges = [0, *itertools.chain.from_iterable(answers), len(text)]
        pieces = [
            self._special.sub(lambda found: self._stand_ins[found[0]], text[start:stop]).replace(HIDING, "")
            for start, stop in itertools.pairwise(edges)
        ]
        is_answer = np.repeat(np.arange(len(pieces)) % 2, [len(piece) for piece in pieces])
        encoding = self._chat.encode("".join(pieces), add_special_tokens=False)
        # By its last character, since a token may take the prompt's last space with it.
        ids, is_learnt = self._real_ids[encoding.ids], is_answer[[max(stop - 1, 0) for _, stop in encoding.offsets]]
        marked = np.where(is_learnt, ids, ~ids)
        return marked if ids[-1] == self.eos_id else np.append(marked, np.int32(~self.eos_id))

    def _answers_in(self, text: str, messages: list[dict[str, Any]]) -> list[tuple[int, int]]:
        """From the end of the prompt that asks for each, to the end of its turn."""
        answers = []
        for number in (number for number, message in enumerate(messages) if message["role"] == "assistant"):
            turn = self._rendered(messages[: number + 1])[0]
            prompt = (
                self._rendered(messages[:number], prompts=True)[0]
                if number
                else turn.rpartition(messages[0]["content"] or turn)[0]
            )
            if not (text.startswith(turn) and turn.startswith(prompt)):
                raise UserError(
                    f"The chat template rewrites the earlier turns of {_opening(messages)}, so the assistant's tokens "
                    "cannot be told. Give --chat-template a copy that has {% generation %} and {% endgeneration %} "
                    "around them."
                )
            answers.append((len(prompt), len(turn)))
        return answers

    def _rendered(self, messages: list[dict[str, Any]], prompts: bool = False) -> tuple[str, list[tuple[int, int]]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, answers = render_jinja_template(
                [messages],
                chat_template=self._template,
                return_assistant_tokens_mask=self._has_tags,
                add_generation_prompt=prompts,
                **self._roles,
            )
        except Exception as error:  # a template raises what it likes
            raise UserError(f"The chat template fails on {_opening(messages)}: {error}") from None
        return texts[0], answers[0] if self._has_tags else []

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._hidden(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._hidden(inner) for inner in value]
        if isinstance(value, str):
            plain = re.sub(f"[{HIDING}{BRACKET}]", "\ufffd", value)
            return self._special.sub(lambda found: HIDING.join(found[0]), plain)
        return value


def _opening(messages: list[dict[str, Any]]) -> str:
    return f"the conversation that begins {messages[0]['content'][:60]!r}"
