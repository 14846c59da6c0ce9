"""What one rank does: cheap checks first, then the heavy imports, then the training loop."""

import hashlib
import logging
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from pretrain.checkpoint import store
from pretrain.checkpoint.store import Branch, TrainState
from pretrain.common.errors import UserError
from pretrain.common.files import write_text
from pretrain.common.progress import show_messages
from pretrain.config.layout import Layout, layout_for
from pretrain.config.load import config_arguments, read_config
from pretrain.config.plugin_digest import plugin_origin
from pretrain.config.plugins import use_plugins_of
from pretrain.config.schema import RunConfig
from pretrain.config.stored import has_been_launched
from pretrain.data.run_data import RunData
from pretrain.model.spec.counts import count_parameters
from pretrain.runs.branch import check_branch, require_apart, starts_as_branch
from pretrain.runs.directory import RunDirectory, Start
from pretrain.runs.resume import ResumeOptions, continued_state, with_saved_table_update
from pretrain.runs.schedule import Schedule
from pretrain.runs.starting_point import is_requeued
from pretrain.runs.wandb_log import catch_up
from pretrain.runtime import toolchain
from pretrain.runtime.ancestry import stop_with_deepspeed
from pretrain.runtime.rank_info import RankInfo, rank_environment, users_environment
from pretrain.runtime.rendezvous import connect
from pretrain.runtime.signals import StopRequest
from pretrain.runtime.watchdog import Watchdog

log = logging.getLogger(__name__)

# The checks get at least this long, however short train.stall_minutes is. So do loading and the first step together.
START_UP_MINUTES = 30


def run_rank(name: str, overrides: Sequence[str], options: ResumeOptions, stop: StopRequest) -> NoReturn:
    info = RankInfo.from_environment()
    info.export()
    stop_with_deepspeed()
    show_messages(info.rank == 0)
    job = hashlib.sha256(repr((name, list(overrides), info.ranks)).encode()).hexdigest()
    watchdog = Watchdog(info, connect(info, job, lambda: bool(stop.signal_number)))
    if exit_file := os.environ.get("PRETRAIN_EXIT_FILE"):
        watchdog.on_exit.append(lambda code: _leave_exit_code(Path(exit_file), code))
    watchdog.run(lambda: _train(name, overrides, options, info, watchdog, stop))


def _leave_exit_code(path: Path, code: int) -> None:
    with suppress(UserError):  # the disk may be full, and the run's lock must still be released
        write_text(path, str(code))


def _train(
    name: str, overrides: Sequence[str], options: ResumeOptions, info: RankInfo, watchdog: Watchdog, stop: StopRequest
) -> None:
    config = read_config(name, overrides)
    watchdog.heartbeat(max(config.train.stall_minutes, START_UP_MINUTES))
    layout_for(config, info.ranks)
    data_overrides = [override for override in overrides if override.startswith("data")]
    run_data = RunData(config, shlex.join(config_arguments(name, data_overrides)))
    require_apart(config)
    if info.rank == 0 and starts_as_branch(config, None if is_requeued(config.run_path) else options.from_step):
        check_branch(config, run_data)
    toolchain.require_compiler(config)
    toolchain.use_node_local_caches()
    hosts = watchdog.hosts()
    ranks_on_host = hosts.count(hosts[info.rank])
    layout = layout_for(config, info.ranks, hosts.count(hosts[0]))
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
    start = None
    if info.rank == 0:
        origin = run_data.origin | code_origin(config) | plugin_origin(config, plugins)
        if not config.train.branch_from and (options.from_step == 0 or not store.checkpoints_in(config.run_path)):
            check_initial_model(config, run_data)
        origin |= weights_origin(config)
        directory = directory or _lock_run(config, watchdog, stop)
        start = directory.open(run_data, origin, plugins, layout, options)
    start, train_state = Start(*watchdog.broadcast(start)), TrainState()
    if start.checkpoint:
        saved = store.read_metadata(Path(start.checkpoint))
        train_state, config = continued_state(saved, config), with_saved_table_update(config, saved.config)
    if start.branch:
        run_data.continue_after(Branch(**start.branch).data)
    schedule = Schedule(config, train_state)
    if train_state.step >= schedule.stop_step and not start.validates_first:
        if directory:
            catch_up(config, directory.id, directory.records())
            directory.conclude(saved.train_state)
        log.info(
            "%s is already at step %d of %d. There is nothing to do.",
            *(config.run_path, train_state.step, schedule.last_step),
        )
        return
    toolchain.require_compiler(config)  # again, since the checkpoint may have chosen the dense update
    _announce(config, layout, run_data, train_state, f"{layout.ranks} × {device.name}")

    from pretrain.train.distributed import join_through
    from pretrain.train.loop import Job, Loop

    if toolchain.needs_host_adam(config):
        toolchain.build_host_adam()
    if config.train.deterministic:
        device.make_deterministic()
    watchdog.heartbeat()
    join_through(watchdog, info, device)
    Loop(Job(config, layout, run_data, device, watchdog, stop, directory, start, train_state)).run()


def _lock_run(config: RunConfig, watchdog: Watchdog, stop: StopRequest) -> RunDirectory:
    directory = RunDirectory(config)
    watchdog.on_exit.append(directory.close)
    directory.lock.on_stop_request(stop.note_stop_command)
    return directory


def _announce(config: RunConfig, layout: Layout, run_data: RunData, train_state: TrainState, devices: str) -> None:
    count, last_step = count_parameters(config.model.architecture), Schedule(config, train_state).last_step
    tables = f" ({count.tables:,} in tables)" if count.tables else ""
    log.info("%s", f"{config.model.attention.capitalize()} attention, {count.total:,} parameters{tables}")
    tables_update = f", {'touched' if config.updates_touched_rows else 'dense'} table update" if count.tables else ""
    tables_update += ", table weights on the host" if config.keeps_tables_on_host else ""
    log.info("%s", f"{devices}: {layout}, threads per rank {os.environ['OMP_NUM_THREADS']}{tables_update}")
    log.info("%s", f"{last_step:,} steps of {config.tokens_per_step:,} tokens in {config.run_path}")
    final_tokens = train_state.tokens + (last_step - train_state.step) * config.tokens_per_step
    for corpus, passes in zip(run_data.corpora, run_data.passes(final_tokens), strict=True):
        if passes > 1:
            log.info("%s", f"The run takes {passes:.2f} epochs over the {len(corpus.train):,} tokens of {corpus.path}.")
    validated = run_data.validation_sequences * config.data.seq_len
    if config.validation.every_steps and validated + config.data.seq_len <= config.validation.tokens:
        log.info("%s", f"Validation uses {validated:,} tokens, which is all that the data holds out.")
    if config.optimizer.warmup_steps > last_step:
        log.warning("The run ends within its %d warm-up steps (optimizer.warmup_steps).", config.optimizer.warmup_steps)
    if train_state.step:
        log.info("Resuming from step %d.", train_state.step)
