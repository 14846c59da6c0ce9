"""Reads a record's `messages`, and spells them as one canonical text."""

import json
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.json_files import JSON_ERRORS, is_too_deep

MESSAGES = "messages"
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# A template is rendered twice for each answer.
MAX_MESSAGES = 2000
SHAPE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


def conversation_text(value: Any, place: str) -> str:
    """Empty if it has no answer to learn from."""
    if isinstance(value, str):  # as a CSV file has it
        try:
            value = json.loads(value) if value.strip() else None
        except JSON_ERRORS:
            raise UserError(f"{place}: the messages are text, and not JSON such as {SHAPE}.") from None
    if value is None:
        return ""
    if not isinstance(value, list) or is_too_deep(value):
        raise UserError(f"{place}: the messages must be a list such as {SHAPE}.")
    if len(value) > MAX_MESSAGES:
        raise UserError(f"{place}: the conversation is over the limit of {MAX_MESSAGES:,} messages. Split it.")
    messages = [_message(message, f"{place}, message {number}") for number, message in enumerate(value, start=1)]
    has_answer = any(own["role"] == "assistant" and (own["content"] or own.get("tool_calls")) for own in messages)
    return json.dumps(messages, ensure_ascii=False, default=str) if has_answer else ""


def _message(message: Any, place: str) -> dict[str, Any]:
    if not (isinstance(message, dict) and "role" in message and {"content", "tool_calls"} & message.keys()):
        raise UserError(f"{place} needs a role and a content, as in {SHAPE}.")
    if (role := str(message["role"]).strip().lower()) not in ROLES:
        raise UserError(f"{place} has the role {role[:40]!r}. Rename it to one of {', '.join(ROLES)}.")
    content = "" if message.get("content") is None else message["content"]
    parts = (
        [part.get("text") if isinstance(part, dict) else part for part in content]
        if isinstance(content, list)
        else [content]
    )
    if not all(isinstance(part, str) for part in parts):
        raise UserError(f"{place} has a content that is not text.")
    # A table gives every message the keys of all the others, with nulls.
    others = {key: message[key] for key in sorted(message) if message[key] is not None}
    return {"role": role, "content": "".join(map(str, parts))} | {
        k: v for k, v in others.items() if k not in ("role", "content")
    }
