"""The versions of the libraries that affect a run's result."""

import importlib.metadata
import platform
from contextlib import suppress

import pretrain

LIBRARIES = ("torch", "deepspeed", "megatron-core", "flash-attn", "numpy")


def versions() -> dict[str, str]:
    found = {"pretrain": pretrain.__version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
