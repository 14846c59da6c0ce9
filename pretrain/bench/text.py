"""Real text for the inference benchmark. Random IDs would read many more of a table's rows."""

import re
from collections import Counter

import numpy as np

from pretrain.common.files import user_path
from pretrain.config.schema import DataConfig, RunConfig
from pretrain.data.batches import check_ids
from pretrain.data.corpus import MissingData, open_corpus
from pretrain.data.indexed import unmarked
from pretrain.data.prepare import sources

TOKENS = 2**20


def real_tokens(config: RunConfig) -> tuple[np.ndarray, str]:
    """The start of the config's data and its name. If that is not prepared, each word of the demo's text is a token."""
    try:
        stream = open_corpus(user_path(path := config.data.shares[0].path), config.data.validation_fraction).train
    except MissingData:
        files = sources.resolve(DataConfig(path="unused", source=[sources.DEMO_CORPUS])).files
        words = re.findall(r"\w+|[^\w\s]", " ".join(file.path.read_text(encoding="utf-8") for file in files))[-TOKENS:]
        ids = {word: rank % config.model.vocab_size for rank, (word, _) in enumerate(Counter(words).most_common())}
        return np.array([ids[word] for word in words]), f"the words of {sources.DEMO_CORPUS}"
    spans = stream.cut(0, min(len(stream), TOKENS))
    return unmarked(np.concatenate([check_ids(span, config.model.vocab_size) for span in spans]).astype(np.int64)), path
