"""The token classes of a run that merges tokens. Once it has them they never change, whatever Unicode does."""

from pathlib import Path

from pretrain.checkpoint.store import TOKEN_CLASSES
from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.data.similar_tokens import token_classes
from pretrain.model.token_classes import spelt
from pretrain.train.start.init_from import initial_model


def token_classes_of(config: RunConfig, checkpoint: str | None, tokenizer: Path | None) -> str | None:
    if not config.model.merge_tokens:
        return None
    if checkpoint:
        return Path(checkpoint, TOKEN_CLASSES).read_text()
    if (folder := initial_model(config)) and folder.arch.merge_tokens:
        return str(folder.settings["token_classes"])
    if tokenizer is None:
        raise UserError("model.merge_tokens needs data that `pretrain prepare` made, for its tokenizer.")
    return spelt(token_classes(tokenizer))
