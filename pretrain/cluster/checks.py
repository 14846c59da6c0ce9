"""What is checked before a job is submitted, so that a mistake does not first wait a day in the queue."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pretrain.checkpoint import store
from pretrain.cluster.awaited_parent import parent_dependency
from pretrain.cluster.queue import Queue
from pretrain.cluster.site import Site
from pretrain.common.errors import UserError
from pretrain.config.fp8 import require_fp8_device, require_torchao
from pretrain.config.layout import layout_for
from pretrain.config.load import config_arguments
from pretrain.config.plugin_digest import plugin_origin
from pretrain.config.plugin_files import read_plugins
from pretrain.config.plugins import use_plugins_of
from pretrain.config.schema import RunConfig
from pretrain.data.phases import PhasedData
from pretrain.plan.advice import memory_advice
from pretrain.plan.hardware import GPUS
from pretrain.plan.memory import GIB, Machine
from pretrain.runs.branch import check_branch, require_apart, require_same_parent, starts_as_branch, warn_if_prunable
from pretrain.runs.resume import ResumeOptions, check_continuation
from pretrain.runs.rewinds import with_rewinds
from pretrain.runs.starting_point import chosen_checkpoint

log = logging.getLogger(__name__)

ASSUMED_GPU = "H800"


@contextmanager
def warning_if(dry_run: bool) -> Iterator[None]:
    """A dry run makes the same checks as a submission, and goes on to show the job."""
    try:
        yield
    except UserError as error:
        if not dry_run:
            raise
        log.warning("Without --dry-run, this would be refused. %s", error)


def check_training(
    config: RunConfig, name: str, site: Site, nodes: int, options: ResumeOptions, dry_run: bool
) -> str | None:
    """Returns what the job must wait for, as sbatch spells it."""
    dependency = None
    try_plugins(config)
    require_torchao(config)
    require_fp8_device(config, GPUS[site.gpu].generation if site.gpu else None)
    origin: dict[str, Any] = dict(plugin_origin(config, read_plugins(config.plugins)))
    with warning_if(dry_run):
        run_data = PhasedData(config, shlex.join(config_arguments(name, [f"data.path={config.data.path}"])))
        run_data.verify()
        origin |= run_data.origin
        require_apart(config)
        if starts_as_branch(config, options.from_step) and not (dependency := parent_dependency(config, run_data)):
            warn_if_prunable(config, check_branch(config, run_data)[1])
    with warning_if(dry_run):
        check_memory(config, site, nodes)
    with warning_if(dry_run):
        run, step = config.run_path, options.from_step
        found = next(iter(store.checkpoints_in(run).values()), None) if step is None else chosen_checkpoint(run, step)
        # The job itself passes over a damaged checkpoint, and checks the model's code.
        if found and store.has_sound_description(found):
            require_same_parent(config, saved := store.read_metadata(found))
            check_continuation(saved, with_rewinds(config, saved.rewinds), origin, options.allow_changes)
    return dependency


def try_plugins(config: RunConfig) -> None:
    """Only a config that uses one waits for torch to load."""
    if config.plugin_parts:
        from pretrain.checkpoint.plugin_code import plugin_code

        use_plugins_of(config)
        plugin_code(config)


def check_memory(config: RunConfig, site: Site, nodes: int) -> None:
    """Only the GPUs' memory. The job checks the host's when it starts."""
    if not (site.gpus_per_node and config.train.check_memory):
        return
    machine = Machine(int(GPUS[site.gpu or ASSUMED_GPU].memory_gib * GIB), 2**62, site.tasks)
    if (problem := memory_advice(config, layout_for(config, nodes * site.tasks, site.tasks), machine)) is None:
        return
    if site.gpu:
        raise UserError(f"{problem}\nThese figures are estimates. To try anyway, add --set train.check_memory=false")
    log.warning(
        "On an %s, the job would not fit. %s\nIf you have other GPUs, set gpu in the site file.", ASSUMED_GPU, problem
    )


def warn_if_queued(config: RunConfig) -> None:
    if numbers := Queue().jobs_of(config.run_path):
        log.warning("Job %s is already queued for %s. Two jobs cannot run there at once.", numbers[0], config.run_path)
