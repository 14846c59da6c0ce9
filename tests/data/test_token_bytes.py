import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

from pretrain.data import tokenizer
from pretrain.data.token_bytes import TokenBytes
from tests.support.texts import paragraphs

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
