"""Makes our model type known to transformers, without importing it before the program does."""

import importlib
import importlib.machinery
import sys
from typing import Any

REGISTRY = "transformers.models.auto.configuration_auto"
OURS = "pretrain.hf.installed_config"


class _AfterRegistry:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == REGISTRY else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                importlib.import_module(OURS)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_with_transformers() -> None:
    if REGISTRY in sys.modules:
        importlib.import_module(OURS)
    else:
        sys.meta_path.insert(0, _AfterRegistry())
