"""How many bytes of UTF-8 text each token stands for, which turns a loss into bits per byte."""

import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from pretrain.data.leading_space import SPACE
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

        # A SentencePiece model without a piece for the space spells its stand-in with three bytes.
        self._spelt_space = [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in SPACE.encode()]
        self._spells_spaces = None not in self._spelt_space and SPACE in repr(tokenizer.normalizer) + repr(
            tokenizer.decoder
        )
        self._prepends_space = "Strip" in repr(tokenizer.decoder)
        has_every_byte = byte_level or tokenizer.token_to_id("<0x00>") is not None
        is_normalised = re.search("Precompiled|NFK|Lowercase|Strip|Regex|Bert", repr(tokenizer.normalizer))
        # Whether the tokens alone say how long the text was.
        self.is_exact = has_every_byte and not is_normalised

    def count(self, input_ids: np.ndarray, targets: np.ndarray) -> int:
        """The bytes of the targets that are not masked. Special tokens have none."""
        previous, ids = input_ids[targets >= 0], targets[targets >= 0]
        at_start = self._is_special[previous]
        total = int(np.where(at_start, self._at_start[ids], self._later[ids]).sum())
        if self._spells_spaces:
            first, second, third = self._spelt_space
            # By the last two bytes alone, since a sequence may be cut within the three.
            total -= 2 * int(((previous == second) & (ids == third)).sum())
            total -= int((at_start & (ids == first)).sum()) if self._prepends_space else 0
        return total
