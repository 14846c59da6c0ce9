"""An export's tokenizer, reloaded by AutoTokenizer, gives the IDs that training saw."""

import io

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from pretrain.data.tokenizer import Encoder, tokenizer_files, write_files
from pretrain.export.writer import export
from tests.support.models import write_checkpoint
from tests.support.small import random_weights, small_config
from tests.support.texts import paragraphs

AWKWARD = st.sampled_from(
    ["</s>", "<s>", "<unk>", "<|endoftext|>", " ", "  ", "\n", "\r\n", "\t", "the", " of", "<0x41>", "é", "🙂", "12"]
)
TEXT = st.lists(AWKWARD | st.text(max_size=6), min_size=1, max_size=20).map("".join).filter(bool)


@pytest.fixture(scope="module", params=["trained", "unigram", "byte_level", "mistral"])
def source(request, prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "unigram":
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(paragraphs(300)), model_writer=model, vocab_size=300, minloglevel=2
        )
        (folder / "a.model").write_bytes(model.getvalue())
        return folder / "a.model"
    if request.param == "byte_level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        options = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        tokenizer.train_from_iterator(
            paragraphs(300), trainers.BpeTrainer(vocab_size=400, show_progress=False, **options)
        )
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder / "tokenizer.json"
    return (
        prepared
        if request.param == "trained"
        else request.getfixturevalue("shared") / "tokenizer" / "mistral-v1-32000.model"
    )


@pytest.fixture(scope="module", params=["memory", "standard"])
def both(request, source, tmp_path_factory):
    folder, encoder = tmp_path_factory.mktemp("export"), Encoder(tokenizer_files(str(source)))
    config = small_config(f"model.attention={request.param}", f"model.vocab_size={encoder.vocab_size}")
    write_files(tokenizer_files(str(source)), folder / "tokenizer")
    write_checkpoint(folder / "run", config, random_weights(config.model.architecture), folder / "tokenizer")
    export(str(folder / "run"), folder / "export")
    assert Encoder(tokenizer_files(str(folder / "export"))).description == encoder.description
    return encoder, AutoTokenizer.from_pretrained(folder / "export")


@given(text=TEXT)
@example(text=" leading space, a literal </s> and\n\n   a run     of spaces ")
def test_the_exported_tokenizer_gives_the_ids_of_training(both, text):
    encoder, reloaded = both
    *body, last = encoder.documents([text.encode()])[0].tolist()
    assert reloaded(text, split_special_tokens=True).input_ids == body
    assert last == reloaded.eos_token_id
    assert last not in body
    typed = [token for token in reloaded.added_tokens_encoder if token in text]
    assert typed or reloaded(text).input_ids == body
    assert reloaded(text + reloaded.eos_token).input_ids[-1] == last


@pytest.fixture(scope="module")
def trained_tokenizer(prepared):
    return AutoTokenizer.from_pretrained(prepared / "tokenizer")


@given(text=TEXT.filter(lambda text: "▁" not in text))
def test_a_trained_tokenizer_is_lossless(trained_tokenizer, text):
    assert trained_tokenizer.decode(trained_tokenizer(text, add_special_tokens=False).input_ids) == text
