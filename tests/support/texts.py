"""Real text that needs no download."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from pretrain.config.schema import DataConfig
from pretrain.data.prepare import sources


def speeches(count):
    files = sources.resolve(DataConfig(path="unused", source=[sources.DEMO_CORPUS])).files
    return [file.path.read_text(encoding="utf-8") for file in files[:count]]


def paragraphs(count):
    return [line.strip() for speech in speeches(30) for line in speech.split("\n") if len(line) > 80][:count]


def conversations(count):
    """Made of real sentences, with answers of very different lengths."""
    texts = paragraphs(4 * count)
    return [
        [
            {
                "role": ("user", "assistant")[turn % 2],
                "content": texts[4 * number + turn][: 9 + 7 * number * turn % 60].strip(),
            }
            for turn in range(2 + number % 2 * 2)
        ]
        for number in range(count)
    ]


def json_lines(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def parquet(texts, kind=None, **columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"text": pa.array(texts, kind), **columns}), sink, row_group_size=20)
    return sink.getvalue().to_pybytes()
