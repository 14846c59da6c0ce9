"""All that decides a run's result: its settings, and the contents of what it was made from."""

from collections.abc import Iterable
from typing import Any

from pretrain.common.provenance import Origin, differences
from pretrain.config.effects import training_settings
from pretrain.config.schema import RunConfig

# A path stands in for the contents only where their digest is unknown.
DIGEST_OF_PATH = {"data.path": "data fingerprint", "train.init_from": "initial weights"}


def identity_of(config: RunConfig, origin: Origin) -> dict[str, Any]:
    paths = {"data.path": config.data.path or [[share.path, share.weight] for share in config.data.shares]}
    return training_settings(config) | paths | {"train.init_from": config.train.init_from, **origin}


def identity_differences(
    first: Origin, second: Origin, then: str = "before", now: str = "now", apart_from: Iterable[str] = ()
) -> list[str]:
    ignored = {*apart_from, *(path for path, key in DIGEST_OF_PATH.items() if key in first and key in second)}
    if first.get("data fingerprint", 1) == second.get("data fingerprint", 2):
        ignored.add("tokenizer")  # the tokens are the same, however its files are spelt
    return differences(first, {key: value for key, value in second.items() if key not in ignored}, then, now)
