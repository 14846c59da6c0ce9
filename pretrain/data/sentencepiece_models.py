"""Trains a SentencePiece model, and converts one for the `tokenizers` library, which exports need."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

from pretrain.common.errors import UserError
from pretrain.data.leading_space import SPACE

SAMPLE_LINE_CHARACTERS = 1000
Piece = sentencepiece_model_pb2.ModelProto.SentencePiece


def train(texts: Iterable[str], vocab_size: int) -> bytes:
    """A BPE model that gives any text back unchanged, white space included."""
    lines = list(_short_lines(texts))
    if not lines:
        raise UserError("The sources have no text to train a tokenizer on.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            fix = f"The text is too short for a vocabulary of {vocab_size}. Ask for at most {most[1]}, or add text."
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            fix = f"This text needs a vocabulary of at least {least[1]} to hold its characters and the 256 bytes."
        else:
            fix = f"SentencePiece could not train a vocabulary of {vocab_size}: {error}"
        raise UserError(fix) from None
    return model.getvalue()


def _short_lines(texts: Iterable[str]) -> Iterator[str]:
    """The trainer drops long lines, and a document may be one line."""
    for text in texts:
        for line in text.split("\n"):
            yield from (line[i : i + SAMPLE_LINE_CHARACTERS] for i in range(0, len(line), SAMPLE_LINE_CHARACTERS))


def parse(model: bytes) -> Any:
    return sentencepiece_model_pb2.ModelProto.FromString(model)


def vocabulary(model: bytes) -> dict[str, int]:
    """Empty if the model is damaged."""
    try:
        return {piece.piece: index for index, piece in enumerate(parse(model).pieces)}
    except DecodeError:
        return {}


def converts_exactly(proto: Any) -> bool:
    """Whether `convert` gives sentencepiece's own IDs for every text, as it does for Llama's and Mistral's kind."""
    return bool(
        proto.trainer_spec.model_type == proto.trainer_spec.BPE
        and proto.trainer_spec.byte_fallback
        and not proto.normalizer_spec.precompiled_charsmap
        and not proto.normalizer_spec.remove_extra_whitespaces
        and not any(piece.type in (Piece.USER_DEFINED, Piece.UNUSED) for piece in proto.pieces)
    )


def convert(proto: Any) -> Tokenizer:
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.treat_whitespace_as_suffix:
        raise UserError(
            "This SentencePiece model cannot be exported. Use a BPE or unigram model that puts spaces at the start of "
            "tokens."
        )
    tokenizer = Tokenizer(_bpe(proto) if trainer.model_type == trainer.BPE else _unigram(proto))
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + ([decoders.Strip(" ", 1, 0)] if spec.add_dummy_prefix else [])
    )
    reserved = [piece.piece for piece in proto.pieces if piece.type in (Piece.UNKNOWN, Piece.CONTROL)]
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False, special=True) for piece in reserved])
    defined = [piece.piece for piece in proto.pieces if piece.type == Piece.USER_DEFINED]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in defined])
    return tokenizer


def _bpe(proto: Any) -> models.BPE:
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == Piece.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # sentencepiece takes the best score, and among equals the leftmost pair: in a run, the one that has grown longest.
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
    return models.BPE(
        {piece.piece: index for index, piece in enumerate(proto.pieces)},
        merges,
        unk_token=proto.pieces[proto.trainer_spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
    )


def _unigram(proto: Any) -> models.Unigram:
    # Reserved pieces get a score that no reading of a text can prefer.
    pieces = [(piece.piece, piece.score if piece.type == Piece.NORMAL else -1e4) for piece in proto.pieces]
    return models.Unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)
