"""An export's tokenizer, reloaded by AutoTokenizer, gives the IDs that training saw."""

import io
import shutil

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaTokenizer

from pretrain.data.tokenizer import Encoder, for_export, tokenizer_files, write_files
from pretrain.hf.export.writer import export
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


@pytest.mark.parametrize("call", [{"truncation": True, "max_length": 16}, {"padding": "max_length", "max_length": 999}])
@pytest.mark.parametrize("given_as", ["", "tokenizer.json"])
def test_a_tokenizers_last_call_changes_no_ids(source, tmp_path, call, given_as):
    write_files(files := tokenizer_files(str(source)), tmp_path / "own")
    used, text = AutoTokenizer.from_pretrained(tmp_path / "own"), paragraphs(1)[0]
    used(text, **call)
    used.save_pretrained(tmp_path / "used")
    found, wanted = (
        Encoder(own).documents([text.encode()]) for own in (tokenizer_files(str(tmp_path / "used" / given_as)), files)
    )
    assert found[0].tolist() == wanted[0].tolist()


@pytest.fixture(scope="module")
def ours_and_llamas(shared, tmp_path_factory):
    model, (ours, theirs) = (
        shared / "tokenizer" / "mistral-v1-32000.model",
        map(tmp_path_factory.mktemp, ("ours", "theirs")),
    )
    write_files(for_export(tokenizer_files(str(model))), ours)
    shutil.copy(model, theirs / "tokenizer.model")
    pair = AutoTokenizer.from_pretrained(ours), LlamaTokenizer.from_pretrained(theirs, legacy=False)
    for tokenizer in pair:
        tokenizer.add_tokens(["</think>", "two words"])
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|user|>"]})
    return pair


@given(
    words=st.lists(
        st.sampled_from(["ab", " the", "\n", " ", "</think>", "<|user|>", "</s>", "<s>", "two words"]), max_size=6
    )
)
def test_added_and_special_tokens_are_read_as_a_llamas_are(ours_and_llamas, words):
    text = "".join(words).lstrip(" ")  # there transformers' Llama differs from SentencePiece, and we do not
    ours, theirs = (tokenizer(text, add_special_tokens=False).input_ids for tokenizer in ours_and_llamas)
    assert ours == theirs


@pytest.mark.parametrize("form", [for_export, dict], ids=["an export's", "the data's"])
def test_an_added_token_inside_a_word_reaches_training_and_the_next_export(prepared, tmp_path, form):
    write_files(form(tokenizer_files(str(prepared))), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["</think>"])
    tokenizer.save_pretrained(tmp_path)
    files = tokenizer_files(str(tmp_path))
    write_files(for_export(files), tmp_path / "next")
    ids = Encoder(files).documents([b"ab</think>c"])[0].tolist()[:-1]
    assert ids[-2:] == [400, tokenizer.convert_tokens_to_ids("c")]
    assert AutoTokenizer.from_pretrained(tmp_path / "next")("ab</think>c").input_ids == ids


def test_a_user_defined_piece_is_read_as_sentencepiece_does(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(paragraphs(300)),
        model_writer=model,
        vocab_size=300,
        model_type="bpe",
        user_defined_symbols=["<sep>"],
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "a.model").write_bytes(model.getvalue())
    encoder, theirs = (
        Encoder(tokenizer_files(str(tmp_path / "a.model"))),
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
    )
    for text in ("the<sep>state", "the <sep> state"):
        assert encoder.documents([text.encode()])[0].tolist()[1:-1] == theirs.encode(text)
