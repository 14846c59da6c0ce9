"""Which of the files in a directory or a glob are held out, by the names that datasets give their splits."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

HELD_OUT = "test|testing|validation|valid|val|dev|eval|evaluation|heldout|held[-_]out|holdout"
# A split's name alone, or with the number of its shard.
WHOLE_NAME = re.compile(rf"({HELD_OUT})([-_ ]?(set|data))?([-_. ]?\d.*)?")
WITHIN_NAME, TRAINING = (re.compile(rf"(?<![a-z])({words})(?![a-z])") for words in (HELD_OUT, "train|training"))


def held_out_files(paths: Sequence[Path]) -> list[Path]:
    """A longer name, such as acid-test.txt, counts only beside files that are named for training.

    If all of them are held out, that is what the user has asked for.
    """
    top = os.path.commonpath([path.absolute().parent for path in paths])
    names = {path: str(path.absolute().relative_to(top)).lower() for path in paths}
    has_training = any(map(TRAINING.search, names.values()))

    def is_held_out(name: str) -> bool:
        parts = Path(name).parts
        if any(WHOLE_NAME.fullmatch(part.partition(".")[0]) for part in parts):
            return True
        if any(map(TRAINING.fullmatch, parts)):
            return False
        # Otherwise the deepest part that names a split decides.
        deciding = next((part for part in reversed(parts) if TRAINING.search(part) or WITHIN_NAME.search(part)), None)
        return has_training and deciding is not None and not TRAINING.search(deciding)

    found = [path for path, name in names.items() if is_held_out(name)]
    return found if len(found) < len(names) else []
