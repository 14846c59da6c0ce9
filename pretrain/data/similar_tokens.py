"""Finds the tokens whose text is equal apart from case and accents, as Engram (arXiv 2601.07372) does."""

from pathlib import Path

from tokenizers import Tokenizer, normalizers

from pretrain.data.tokenizer import DEFINITION


def token_classes(tokenizer_folder: Path) -> list[int]:
    """For each ID, the lowest one with such a text."""
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / DEFINITION))
    plain = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    )
    ids, lowest, classes = range(max(tokenizer.get_vocab().values()) + 1), dict[str, int](), []
    # Twice, since decoding drops the space before a text's first token. A special token gives no text.
    for id_, text in enumerate(tokenizer.decode_batch([[id_, id_] for id_ in ids])):
        key = "" if "\ufffd" in text else plain.normalize_str(text)
        classes.append(lowest.setdefault(key, id_) if key else id_)
    return classes
