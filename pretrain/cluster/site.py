"""The site file, which holds a cluster's Slurm settings."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.common.yaml_files import read_settings
from pretrain.config.fields import Count, CountOrZero, Section, Text
from pretrain.config.load import validate_section
from pretrain.config.schema import BlendEntry, RunConfig
from pretrain.plan.hardware import GPUS


def _option_value(value: Any) -> str | int:
    if not isinstance(value, str | int):
        raise ValueError("give text, a whole number, or true for an option with no value")
    return value


def _known_gpu(name: str) -> str:
    if name not in GPUS:
        raise ValueError(f"{name!r} is not one of {', '.join(GPUS)}")
    return name


def _command(text: str) -> str:
    if not shlex.split(text):
        raise ValueError("it names no program")
    return text


class Site(Section):
    setup: list[str] = []
    """Shell lines that the job runs first, such as `module load`."""
    python: Text = sys.executable
    """By default the interpreter that runs `submit`."""
    data_root: Text = "."
    """A job's relative `data.path` starts here. Variables such as `$SCRATCH` are expanded."""
    run_root: Text = "."
    """The same for `run_dir`."""
    partition: Text | None = None
    account: Text | None = None
    time: Text = "24:00:00"
    """A requeued job gets it again."""
    gpus_per_node: CountOrZero = 8
    """0 trains on CPUs."""
    gpu: Annotated[Text, AfterValidator(_known_gpu)] | None = None
    """As `plan --gpu` names it. A job that would not fit is then refused."""
    tasks_per_node: Count | None = None
    """By default one for each GPU."""
    cpus_per_task: Count = 8
    """For the table update. Slurm may count hardware threads, so give a rank its share of the node."""
    memory: Text = "0"
    """For a training job. 0 is the whole node's."""
    command_memory: Text = "32G"
    """For a job that prepares data or evaluates."""
    sbatch: dict[str, Annotated[str | int | bool, BeforeValidator(_option_value)]] = {}
    """Further options for every job, such as `{"qos": "long"}`. `gres` and `mem-per-*` replace ours."""
    save_seconds: Count = 600
    """How long before its time limit a job saves. A limit under twice this gives a quarter of itself."""
    max_idle_starts: Count = 3
    """The job gives up after this many launches in a row that saved nothing."""
    alert_command: Annotated[Text, AfterValidator(_command)] | None = None
    """Runs for each of a run's events, without a shell. By default `$PRETRAIN_ALERT_COMMAND`."""
    node_check: Text | None = None
    """A shell line that each node must also pass before a requeued job trains, such as `dcgmi diag -r 1`."""

    @property
    def tasks(self) -> int:
        return self.tasks_per_node or self.gpus_per_node or 1

    def placed(self, config: RunConfig) -> RunConfig:
        """With its relative paths put under the site's roots."""
        data = config.data
        paths: dict[str, Any] = {"path": data.path and under(self.data_root, data.path)}
        paths["blend"] = self._placed(data.blend)
        paths["phases"] = [phase.model_copy(update={"blend": self._placed(phase.blend)}) for phase in data.phases]
        tasks = config.validation.task_data and under(self.data_root, config.validation.task_data)
        parent = config.train.branch_from and under(self.run_root, config.train.branch_from)
        sections = {
            "data": data.model_copy(update=paths),
            "train": config.train.model_copy(update={"branch_from": parent}),
            "validation": config.validation.model_copy(update={"task_data": tasks}),
        }
        return config.model_copy(update={"run_dir": under(self.run_root, config.run_dir), **sections})

    def _placed(self, blend: list[BlendEntry] | None) -> list[BlendEntry] | None:
        return blend and [share.model_copy(update={"path": under(self.data_root, share.path)}) for share in blend]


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
