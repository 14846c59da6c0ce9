import hashlib
import io
import json
import math

import numpy as np
import pytest
import sentencepiece
from tokenizers import ByteLevelBPETokenizer

from pretrain.config.layout import Layout
from pretrain.data import tokenizer
from pretrain.data.run_data import RunData
from pretrain.data.token_bytes import TokenBytes
from tests.support.small import small_config
from tests.support.texts import json_lines, paragraphs

TEXTS = ["The state of the  Union.\n\tIt is 42.", " naïve 日本語 🙂 \ufffd <s> </s>", "a"]


@pytest.fixture(params=["sentencepiece", "byte_level", "mistral"])
def folder(request, tmp_path):
    if request.param == "sentencepiece":
        return request.getfixturevalue("prepared") / "tokenizer"
    if request.param == "mistral":
        source = request.getfixturevalue("shared") / "tokenizer" / "mistral-v1-32000.model"
    else:
        trained, source = ByteLevelBPETokenizer(), tmp_path / "own.json"
        trained.train_from_iterator([*paragraphs(20), "日本語 " * 50], 400, special_tokens=["<|endoftext|>"])
        trained.save(str(source))
    tokenizer.write_files(tokenizer.tokenizer_files(str(source)), tmp_path / "tokenizer")
    return tmp_path / "tokenizer"


def test_the_tokens_bytes_are_the_texts_wherever_sequences_are_cut(folder):
    encoder, texts = tokenizer.Encoder(tokenizer.read_files(folder)), [text.encode() for text in TEXTS]
    ids = np.concatenate([[encoder.eos_id], *encoder.documents(texts)])
    lengths = TokenBytes(folder, encoder.vocab_size + 3)
    one_by_one = sum(lengths.count(ids[n : n + 1], ids[n + 1 : n + 2]) for n in range(len(ids) - 1))
    assert one_by_one == lengths.count(ids[:-1], ids[1:]) == sum(map(len, texts))
    assert lengths.count(ids[:-1], np.full(len(ids) - 1, -100)) == 0


@pytest.mark.parametrize("kind", ["no space piece", "unknown characters"])
def test_held_out_bytes_are_those_of_the_real_text(cli, tmp_path, kind):
    model, texts = io.BytesIO(), [f"{text} 日本語の文章" for text in paragraphs(200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.replace(" ", "") if kind == "no space piece" else text for text in paragraphs(200)),
        model_writer=model,
        vocab_size=400,
        model_type="bpe",
        byte_fallback=kind == "no space piece",
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=kind != "no space piece",
        minloglevel=2,
    )
    (tmp_path / "a.model").write_bytes(model.getvalue())
    (tmp_path / "a.jsonl").write_bytes(json_lines(texts))
    cli(
        "prepare",
        tmp_path / "a.jsonl",
        "--out",
        tmp_path / "data",
        "--tokenizer",
        tmp_path / "a.model",
        "--validation-fraction",
        0.5,
    ).ok()
    real = sum(len(text.encode()) for text in texts if hashlib.sha256(text.encode()).digest()[0] < 128)

    def counted():
        data = RunData(
            small_config(f"data.path={tmp_path / 'data'}", "model.vocab_size=400", "validation.tokens=1000000")
        )
        return sum(data.text_bytes(batch) for batch in data.held_out_batches("val", Layout(1, 1, 7, 1), 0))

    # Sequences of 16 leave out the last few tokens.
    assert counted() == pytest.approx(real, abs=60)
    manifest = json.loads((tmp_path / "data" / "manifest.json").read_text())
    del manifest["bytes_ratio"]
    (tmp_path / "data" / "manifest.json").write_text(json.dumps(manifest))
    assert counted() == pytest.approx(real if kind == "no space piece" else math.nan, abs=60, nan_ok=True)
