"""Any supported tokenizer, brought to one directory that both `prepare` and `AutoTokenizer` read the same way."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers, processors

from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.common.json_files import check_format_version, read_json
from pretrain.common.provenance import digest
from pretrain.data import hub, leading_space, sentencepiece_models

TOKENIZER_FORMAT_VERSION = 1
DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
# Not tokenizer.model, which transformers would convert in its own, inexact way.
SENTENCEPIECE = "sentencepiece.model"
MAX_TOKENIZER_BYTES = 256 * 2**20
USUAL_BOS = ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]")
USUAL_EOS = ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>", "[EOS]")

# An export's differ from these. Typed special tokens become their IDs, and the class has its widely known name.
TRAINING_SETTINGS = {"tokenizer_class": "TokenizersBackend", "split_special_tokens": True}
EXPORT_SETTINGS = {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": False}

# A tokenizer directory's files by name.
TokenizerFiles = dict[str, bytes]


def tokenizer_files(name: str) -> TokenizerFiles:
    """From a sentencepiece model, a tokenizer.json, a directory or a Hub name."""
    path = user_path(name)
    if not path.exists():
        if not hub.is_hub_name(name):
            raise UserError(f"There is no tokenizer at {name}.")
        path = hub.snapshot(name, hub.TOKENIZER_FILES, "tokenizer*", "tokenizer")
    if path.is_dir():
        return _from_folder(folder_in(path))
    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_TOKENIZER_BYTES >> 20} MiB. Check that it is a tokenizer.")
    return _from_json(path) if path.suffix.lower() == ".json" else from_sentencepiece(path.read_bytes(), str(path))


def folder_in(path: Path) -> Path:
    """Prepared data and checkpoints keep theirs in a subdirectory."""
    return path / "tokenizer" if (path / "tokenizer").is_dir() else path


def from_sentencepiece(model: bytes, origin: str) -> TokenizerFiles:
    try:
        proto = sentencepiece_models.parse(model)
    except DecodeError:
        proto = None
    if not (proto and proto.pieces):
        raise UserError(f"{origin} is neither a SentencePiece model nor a .json tokenizer.")
    spec = proto.trainer_spec
    bos, eos = (proto.pieces[index].piece if index >= 0 else None for index in (spec.bos_id, spec.eos_id))
    files = _files(sentencepiece_models.convert(proto), bos, eos, origin)
    if any(piece.type == piece.USER_DEFINED for piece in proto.pieces):
        files[DEFINITION] = leading_space.only_at_the_start(files[DEFINITION])
    # Other kinds are encoded with the converted tokenizer, so that an export always gives the IDs of training.
    return files | {SENTENCEPIECE: model} if sentencepiece_models.converts_exactly(proto) else files


def _own_files(folder: Path) -> TokenizerFiles | None:
    """A tokenizer that we wrote, byte for byte, so that its fingerprint stays the same."""
    settings = read_json(folder / SETTINGS) if (folder / SETTINGS).is_file() else {}
    if "format_version" not in settings or not (folder / DEFINITION).is_file():
        return None
    check_format_version(settings, TOKENIZER_FORMAT_VERSION, folder / SETTINGS)
    files = read_files(folder)
    tokenizer = _parsed(folder / DEFINITION)
    if not (isinstance(settings.get("eos_token"), str) and "bos_token" in settings):
        return None
    if EXPORT_SETTINGS.items() <= settings.items():
        files = _with_settings(files, TRAINING_SETTINGS)
    if _forget_calls(tokenizer):
        files[DEFINITION] = tokenizer.to_str().encode()
    files[DEFINITION] = _as_data_has_it(files[DEFINITION], tokenizer)
    if any(token.normalized for token in _plain_added_tokens(tokenizer)):  # as `add_tokens` makes them
        files[DEFINITION] = leading_space.only_at_the_start(files[DEFINITION])
    # `prepare` encodes with the SentencePiece model, which would ignore an edit to tokenizer.json.
    if SENTENCEPIECE in files and sentencepiece_models.vocabulary(files[SENTENCEPIECE]) != tokenizer.get_vocab():
        del files[SENTENCEPIECE]
    return files


def for_export(files: TokenizerFiles, keeps_leading_spaces: bool = False) -> TokenizerFiles:
    if not (keeps_leading_spaces or _plain_added_tokens(Tokenizer.from_str(files[DEFINITION].decode()))):
        files = files | {DEFINITION: leading_space.only_at_the_start(files[DEFINITION])}
    return _with_settings(files, EXPORT_SETTINGS)


def _as_data_has_it(definition: bytes, tokenizer: Tokenizer) -> bytes:
    return definition if _plain_added_tokens(tokenizer) else leading_space.before_every_stretch(definition)


def _plain_added_tokens(tokenizer: Tokenizer) -> list[AddedToken]:
    """Training text can hold these, so with any of them the place of the leading space changes its IDs."""
    return [token for token in tokenizer.get_added_tokens_decoder().values() if not token.special]


def settings_of(files: TokenizerFiles) -> dict[str, Any]:
    return dict(json.loads(files[SETTINGS]))


def _with_settings(files: TokenizerFiles, changes: dict[str, Any]) -> TokenizerFiles:
    return files | {SETTINGS: json.dumps(settings_of(files) | changes, indent=2).encode()}


def _from_folder(folder: Path) -> TokenizerFiles:
    if files := _own_files(folder):
        return files
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return _files(loaded.backend_tokenizer, loaded.bos_token, loaded.eos_token, str(folder))
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{folder} holds no tokenizer that transformers can load: {str(error)[:200]}") from None


def _parsed(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing more specific
        raise UserError(f"{path} is not a tokenizer.json: {error}") from None


def _forget_calls(tokenizer: Tokenizer) -> bool:
    """A saved tokenizer keeps the truncation and padding of its last call, and any dropout. Returns whether it had."""
    had_any = bool(tokenizer.truncation or tokenizer.padding)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout, had_any = None, True
    return had_any


def _from_json(path: Path) -> TokenizerFiles:
    tokenizer = _parsed(path)
    settings = read_json(path.with_name(SETTINGS)) if path.with_name(SETTINGS).is_file() else {}

    def special(key: str, usual: tuple[str, ...]) -> str | None:
        token = settings.get(key, next((name for name in usual if tokenizer.token_to_id(name) is not None), None))
        return token["content"] if isinstance(token, dict) else token

    return _files(tokenizer, special("bos_token", USUAL_BOS), special("eos_token", USUAL_EOS), str(path))


def _files(tokenizer: Tokenizer, bos: str | None, eos: str | None, origin: str) -> TokenizerFiles:
    if eos is None or tokenizer.token_to_id(eos) is None:
        raise UserError(f"{origin} has no end-of-text token. Set eos_token in a {SETTINGS} in the same directory.")
    _forget_calls(tokenizer)
    tokenizer.add_special_tokens([token for token in (bos, eos) if token])
    _keep_as_text(tokenizer, [token for token in (bos, eos) if token])
    prefix = [bos] if bos else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*prefix, "$A"],
        pair=[*prefix, "$A", "$B"],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in prefix],
    )
    settings = {
        "format_version": TOKENIZER_FORMAT_VERSION,
        "tokenizer_class": TRAINING_SETTINGS["tokenizer_class"],
        "bos_token": bos,
        "eos_token": eos,
        "pad_token": eos,
        "padding_side": "left",
        "split_special_tokens": TRAINING_SETTINGS["split_special_tokens"],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    definition = _as_data_has_it(tokenizer.to_str().encode(), tokenizer)
    return {DEFINITION: definition, SETTINGS: json.dumps(settings, indent=2).encode()}


def _keep_as_text(tokenizer: Tokenizer, specials: list[str]) -> None:
    """A unigram model would find a literal </s> in its vocabulary, so such text is cut after its first character."""
    for token in dict.fromkeys(specials):
        if len(token) > 1 and tokenizer.token_to_id(token) in {piece.id for piece in tokenizer.model.tokenize(token)}:
            cut = pre_tokenizers.Split(
                Regex(f"{re.escape(token[0])}(?={re.escape(token[1:])})"), "merged_with_previous"
            )
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
                [step for step in (tokenizer.pre_tokenizer, cut) if step is not None]
            )


def write_files(files: TokenizerFiles, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_files(folder: Path) -> TokenizerFiles:
    names = (DEFINITION, SETTINGS, SENTENCEPIECE)
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def fingerprint(files: TokenizerFiles) -> str:
    return hashlib.sha256(files.get(DEFINITION, b"") + files.get(SETTINGS, b"")).hexdigest()


def vocabulary_digest(folder: Path, size: int | None) -> str:
    """Of what the IDs below `size` mean."""
    pieces = sorted((id_, token) for token, id_ in _parsed(folder / DEFINITION).get_vocab().items())
    return digest(pieces[:size])


def disagreement(first: TokenizerFiles, second: TokenizerFiles) -> str | None:
    """An ID that means different tokens to the two. A tokenizer that only adds tokens to the other agrees with it."""
    ours, theirs = (
        {id_: token for token, id_ in Tokenizer.from_str(files[DEFINITION].decode()).get_vocab().items()}
        for files in (first, second)
    )
    if clashes := [id_ for id_ in ours.keys() & theirs.keys() if ours[id_] != theirs[id_]]:
        return f"ID {min(clashes)} is {ours[min(clashes)]!r} in one and {theirs[min(clashes)]!r} in the other"
    return None


class Encoder:
    """Both libraries release the GIL while they encode, so threads can share one encoder."""

    # Whether it marks tokens that are not learnt.
    has_marks = False

    def __init__(self, files: TokenizerFiles) -> None:
        self._tokenizer = Tokenizer.from_str(files[DEFINITION].decode())
        self._tokenizer.encode_special_tokens = True
        model = files.get(SENTENCEPIECE)
        self._sentencepiece = sentencepiece.SentencePieceProcessor(model_proto=model) if model else None
        settings = settings_of(files)
        self.bos_id = self._tokenizer.token_to_id(settings["bos_token"]) if settings["bos_token"] else None
        if (eos_id := self._tokenizer.token_to_id(settings["eos_token"])) is None:
            raise UserError(f"The tokenizer lacks {settings['eos_token']!r}, the eos_token of its {SETTINGS}.")
        self.eos_id = eos_id
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1
        self.description: dict[str, Any] = {
            "vocab_size": self.vocab_size,
            "bos_id": self.bos_id,
            "eos_id": self.eos_id,
            "sha256": fingerprint(files),
        }

    def documents(self, texts: list[bytes]) -> list[np.ndarray]:
        """Each UTF-8 text as BOS if there is one, its IDs, and EOS."""
        bodies: list[Any]
        if self._sentencepiece is not None:
            bodies = self._sentencepiece.encode(texts, return_type="numpy", num_threads=1)
        else:
            encodings = self._tokenizer.encode_batch_fast([text.decode() for text in texts], add_special_tokens=False)
            bodies = [np.array(encoding.ids, np.int32) for encoding in encodings]
        head = np.array([] if self.bos_id is None else [self.bos_id], np.int32)
        tail = np.array([self.eos_id], np.int32)
        return [np.concatenate([head, body, tail]) for body in bodies]
