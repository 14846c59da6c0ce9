"""How many bytes of UTF-8 text each token stands for, which turns a loss into bits per byte."""

import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from pretrain.data.tokenizer import DEFINITION


class TokenBytes:
    """Counts token by token, since decoding a sequence would garble the characters that its ends cut."""

    def __init__(self, tokenizer_folder: Path, vocab_size: int) -> None:
        tokenizer = Tokenizer.from_file(str(tokenizer_folder / DEFINITION))
        byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._is_special = np.zeros(vocab_size, bool)
        self._is_special[[id_ for id_, token in tokenizer.get_added_tokens_decoder().items() if token.special]] = True
        # A token may bring a space with it that a document's first token does not.
        self._at_start, self._later = np.zeros((2, vocab_size), np.int64)
        for piece, id_ in tokenizer.get_vocab().items():
            once, twice = (tokenizer.decode([id_] * count) for count in (1, 2))
            if "\ufffd" in once and (byte_level or re.fullmatch(r"<0x[0-9A-F]{2}>", piece)):  # part of a character
                self._at_start[id_] = self._later[id_] = len(piece) if byte_level else 1
            else:
                self._at_start[id_], self._later[id_] = len(once.encode()), len(twice.encode()) - len(once.encode())

    def count(self, input_ids: np.ndarray, targets: np.ndarray) -> int:
        """The bytes of the targets that are not masked. Special tokens have none."""
        previous, ids = input_ids[targets >= 0], targets[targets >= 0]
        return int(np.where(self._is_special[previous], self._at_start[ids], self._later[ids]).sum())
