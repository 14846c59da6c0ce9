"""Real text that needs no download."""

import json

from pretrain.config.schema import DataConfig
from pretrain.data.prepare import sources


def speeches(count):
    files = sources.resolve(DataConfig(path="unused", source=[sources.DEMO_CORPUS])).files
    return [file.path.read_text(encoding="utf-8") for file in files[:count]]


def paragraphs(count):
    return [line.strip() for speech in speeches(30) for line in speech.split("\n") if len(line) > 80][:count]


def json_lines(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts).encode()
