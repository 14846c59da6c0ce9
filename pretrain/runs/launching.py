"""Trains a run on this machine."""

import shlex
from collections.abc import Sequence

from pretrain.config.fp8 import require_torchao
from pretrain.config.layout import layout_for
from pretrain.config.load import config_arguments, read_config
from pretrain.data.phases import PhasedData
from pretrain.runs.branch import check_branch, require_apart, starts_as_branch
from pretrain.runs.resume import ResumeOptions
from pretrain.runtime.launcher import launch
from pretrain.runtime.resources import local_gpus


def train_here(name: str, overrides: Sequence[str], ranks: int | None, options: ResumeOptions) -> int:
    """Returns the job's exit code."""
    config, arguments = read_config(name, overrides), config_arguments(name, overrides)
    require_apart(config)
    require_torchao(config)
    if starts_as_branch(config, options.from_step):
        about_data = config_arguments(name, [override for override in overrides if override.startswith("data")])
        check_branch(config, PhasedData(config, shlex.join(about_data)))
    layout = layout_for(config, ranks or local_gpus() or config.parallel.fewest_ranks)
    return launch([*arguments, *options.arguments()], layout.ranks)
