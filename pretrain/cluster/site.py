"""The site file, which holds a cluster's Slurm settings. docs/slurm.md describes the keys."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.common.yaml_files import read_settings
from pretrain.config.load import validate_section
from pretrain.config.schema import Count, CountOrZero, RunConfig, Section, Text
from pretrain.plan.hardware import GPUS


def _option_value(value: Any) -> str | int:
    if not isinstance(value, str | int):
        raise ValueError("give text, a whole number, or true for an option with no value")
    return value


def _known_gpu(name: str) -> str:
    if name not in GPUS:
        raise ValueError(f"{name!r} is not one of {', '.join(GPUS)}")
    return name


class Site(Section):
    setup: list[str] = []
    python: Text = sys.executable
    data_root: Text = "."
    run_root: Text = "."
    partition: Text | None = None
    account: Text | None = None
    time: Text = "24:00:00"
    gpus_per_node: CountOrZero = 8
    gpu: Annotated[Text, AfterValidator(_known_gpu)] | None = None
    tasks_per_node: Count | None = None
    cpus_per_task: Count = 8
    # sbatch takes 0 for all of a node's memory.
    memory: Text = "0"
    command_memory: Text = "32G"
    sbatch: dict[str, Annotated[str | int | bool, BeforeValidator(_option_value)]] = {}
    save_seconds: Count = 600
    max_idle_starts: Count = 3

    @property
    def tasks(self) -> int:
        return self.tasks_per_node or self.gpus_per_node or 1

    def placed(self, config: RunConfig) -> RunConfig:
        """With its relative paths put under the site's roots."""
        data = config.data
        paths: dict[str, Any] = {"path": data.path and under(self.data_root, data.path)}
        paths["blend"] = data.blend and [
            s.model_copy(update={"path": under(self.data_root, s.path)}) for s in data.blend
        ]
        parent = config.train.branch_from and under(self.run_root, config.train.branch_from)
        sections = {
            "data": data.model_copy(update=paths),
            "train": config.train.model_copy(update={"branch_from": parent}),
        }
        return config.model_copy(update={"run_dir": under(self.run_root, config.run_dir), **sections})


def under(root: str, path: str | Path) -> str:
    expanded = os.path.expandvars(root)
    if unset := re.search(r"\$\{?\w+", expanded):
        raise UserError(f"The site file's path {root} uses the environment variable {unset[0]}, which is not set.")
    return str((user_path(expanded) / user_path(path)).absolute())


def load_site(path: Path | None, flags: Mapping[str, Any] = {}, sbatch: Sequence[str] = ()) -> Site:
    """The file, then the command line."""
    if path is None and os.environ.get("PRETRAIN_SITE"):
        path = user_path(os.environ["PRETRAIN_SITE"])
    site = validate_section(Site, read_settings(path), str(path)) if path else Site()
    given = {key: value for key, value in flags.items() if value is not None}
    pairs = [re.split(r"[= ]", option.strip(), maxsplit=1) for option in sbatch]
    options = site.sbatch | {name: value[0] if value else True for name, *value in pairs}
    return validate_section(Site, site.model_dump() | given | {"sbatch": options}, "The options")
