"""What one rank does: cheap checks first, then the heavy imports, then the training loop."""

import datetime
import hashlib
import logging
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.common.files import write_text
from pretrain.common.progress import show_messages
from pretrain.config.layout import layout_for, phase_layouts
from pretrain.config.load import config_arguments, read_config
from pretrain.config.plugin_digest import plugin_origin
from pretrain.config.plugins import use_plugins_of
from pretrain.config.schema import RunConfig
from pretrain.config.stored import has_been_launched
from pretrain.data.phases import PhasedData
from pretrain.runs.branch import check_branch, require_apart, starts_as_branch
from pretrain.runs.directory import RunDirectory, Start
from pretrain.runs.events import Events, report_failure
from pretrain.runs.resume import ResumeOptions
from pretrain.runs.schedule import Schedule
from pretrain.runs.starting_point import is_requeued
from pretrain.runs.wandb_log import catch_up
from pretrain.runtime import toolchain
from pretrain.runtime.ancestry import stop_with_deepspeed
from pretrain.runtime.rank_info import RankInfo, rank_environment, users_environment
from pretrain.runtime.rendezvous import connect
from pretrain.runtime.signals import StopRequest
from pretrain.runtime.waiting import OwnTime
from pretrain.runtime.watchdog import Ending, Watchdog
from pretrain.train.announce import announce
from pretrain.train.job import EXIT_FILE_VARIABLE, START_UP_MINUTES, Job
from pretrain.train.scorer import OpenScorer

if TYPE_CHECKING:
    from pretrain.parallel.device import Device

log = logging.getLogger(__name__)


def run_rank(
    name: str, overrides: Sequence[str], options: ResumeOptions, stop: StopRequest, open_scorer: OpenScorer
) -> NoReturn:
    info = RankInfo.from_environment()
    info.export()
    stop_with_deepspeed()
    show_messages(info.rank == 0)
    job = hashlib.sha256(repr((name, list(overrides), info.ranks)).encode()).hexdigest()
    watchdog = Watchdog(info, connect(info, job, lambda: bool(stop.signal_number)))
    if exit_file := os.environ.get(EXIT_FILE_VARIABLE):
        watchdog.on_exit.append(lambda ending: _leave_exit_code(Path(exit_file), ending.code))
    watchdog.run(lambda: _train(name, overrides, options, info, watchdog, stop, open_scorer))


def _leave_exit_code(path: Path, code: int) -> None:
    with suppress(UserError):  # the disk may be full, and the run's lock must still be released
        write_text(path, str(code))


def _train(
    name: str,
    overrides: Sequence[str],
    options: ResumeOptions,
    info: RankInfo,
    watchdog: Watchdog,
    stop: StopRequest,
    open_scorer: OpenScorer,
) -> None:
    config = read_config(name, overrides)
    watchdog.heartbeat(max(config.train.stall_minutes, START_UP_MINUTES))
    layout_for(config, info.ranks)
    data_overrides = [override for override in overrides if override.startswith("data")]
    data = PhasedData(config, shlex.join(config_arguments(name, data_overrides)))
    require_apart(config)
    if info.rank == 0 and starts_as_branch(config, None if is_requeued(config.run_path) else options.from_step):
        check_branch(config, data)
    toolchain.require_compiler(config)
    toolchain.use_node_local_caches()
    hosts = watchdog.hosts()
    ranks_on_host, ranks_per_node = hosts.count(hosts[info.rank]), hosts.count(hosts[0])
    layout = layout_for(config, info.ranks, ranks_per_node)
    os.environ.update(rank_environment(ranks_on_host) | users_environment())
    # Before the slow imports, so that `pretrain stop` finds the job. A new run's directory waits for the checks.
    directory = _lock_run(config, watchdog, stop) if info.rank == 0 and has_been_launched(config.run_path) else None
    plugins = use_plugins_of(config)  # not earlier, since a plugin may import torch, which reads those variables

    from pretrain.parallel.device import Device
    from pretrain.train.start.init_from import check_initial_model
    from pretrain.train.start.origin import code_origin, weights_origin
    from pretrain.train.start.preflight import check_machine

    device = Device(info.local_rank)
    device.bind_to_numa_node(ranks_on_host)
    check_machine(config, layout, device, ranks_on_host)
    if watchdog.broadcast(device.is_cuda) != device.is_cuda:
        raise UserError(f"Only one of {hosts[0]} and {hosts[info.rank]} has GPUs. Run `pretrain doctor` on both.")
    origin, scorer = {}, None
    if info.rank == 0:
        origin = code_origin(config) | plugin_origin(config, plugins)
        if not config.train.branch_from and (options.from_step == 0 or not store.checkpoints_in(config.run_path)):
            check_initial_model(config, data.first)
        origin |= weights_origin(config)
        if config.validation.scores_tasks:
            scorer = open_scorer(config.validation, data.first.tokenizer_folder)
        directory = directory or _lock_run(config, watchdog, stop)

    def open_run(config: RunConfig, options: ResumeOptions, data: PhasedData) -> Job:
        opened = None
        if owner := directory:
            made_from = data.origin | origin
            opened = owner.disk.patiently(lambda: owner.open(config, data, made_from, plugins, layout, options))
        start = Start.from_json(watchdog.broadcast(opened and opened.as_json()))
        config = start.metadata.config
        layouts = phase_layouts(config, info.ranks, ranks_per_node)
        return Job(start, data.skipping_as(config), layouts, ranks_per_node, watchdog, stop, directory, scorer)

    job = open_run(config, options, data)
    _prepare_for_a_crash(config.run_path, watchdog)
    if _has_nothing_to_do(job):
        return
    toolchain.require_compiler(job.config)  # again, since the checkpoint may have chosen the dense update
    if directory:
        announce(job, device.name)
    # What this launch was allowed to change still holds after going back to an earlier checkpoint.
    again = ResumeOptions(options.allow_changes)
    _run_loops(job, info, device, lambda config: open_run(config, again, PhasedData(config)))


def _run_loops(job: Job, info: RankInfo, device: "Device", reopen: Callable[[RunConfig], Job]) -> None:
    from pretrain.parallel.device import compute_dtype
    from pretrain.parallel.groups import ProcessGroups
    from pretrain.train.attention_kernel import kernel_remarks
    from pretrain.train.distributed import flight_record, join_through
    from pretrain.train.loop import Loop
    from pretrain.train.trainer import Trainer

    if toolchain.needs_host_adam(job.config):
        toolchain.build_host_adam()
    if job.config.train.deterministic:
        device.make_deterministic()
    job.watchdog.heartbeat()
    join_through(job.watchdog, info, device)
    job.watchdog.evidence.flight_record = lambda: flight_record(device)
    groups = ProcessGroups(job.layouts[1], job.config.model.architecture.num_kv_heads)
    job.watchdog.count_collectives = groups.collectives_begun
    trainer = Trainer(job.config, groups, device)
    for remark in kernel_remarks(job.config, device, compute_dtype(job.config)) if job.directory else ():
        log.info("%s", remark)
    own_time, is_trained = OwnTime(), False
    while config := Loop(job, trainer, own_time, is_trained).run():
        job, is_trained = reopen(config), True
        job.allow_for_start_up()


def _has_nothing_to_do(job: Job) -> bool:
    config, train_state = job.config, job.start.metadata.train_state
    schedule = Schedule(config, train_state)
    if train_state.step < schedule.stop_step or job.start.validates_first:
        return False
    if job.directory:
        catch_up(config, job.directory.id, job.directory.records())
        job.directory.conclude(train_state)
    steps = train_state.step, schedule.last_step
    log.info("%s is already at step %d of %d. There is nothing to do.", config.run_path, *steps)
    return True


def _lock_run(config: RunConfig, watchdog: Watchdog, stop: StopRequest) -> RunDirectory:
    def while_waiting() -> bool:
        watchdog.excuse()
        return not stop.signal_number

    directory = RunDirectory(config, while_waiting)
    watchdog.on_exit.append(directory.close)
    directory.lock.on_stop_request(stop.note_stop_command)
    return directory


def _prepare_for_a_crash(run: Path, watchdog: Watchdog) -> None:
    def report(ending: Ending) -> None:
        report_failure(events := Events(run), ending, without_rank_0=True)
        events.finish()

    name = watchdog.broadcast(f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{os.urandom(2).hex()}")
    watchdog.evidence.folder = run / "crashes" / name
    watchdog.on_loss_of_rank_0.append(report)
