"""What the log says about a run before its first step."""

import logging
import os
from pathlib import Path

from pretrain.model.spec.counts import count_parameters
from pretrain.runs.schedule import Schedule
from pretrain.train.job import Job

log = logging.getLogger(__name__)


def announce(job: Job, device_name: str) -> None:
    config, saved = job.config, job.start.metadata
    count, schedule = count_parameters(config.model.architecture), Schedule(config, saved.train_state)
    phase = config.pace.phase_after(saved.train_state.tokens)
    layout, data = job.layouts[phase], job.data.phases[phase]
    tables = f" ({count.tables:,} in tables)" if count.tables else ""
    log.info("%s", f"{config.model.attention.capitalize()} attention, {count.total:,} parameters{tables}")
    tables_update = f", {'touched' if config.updates_touched_rows else 'dense'} table update" if count.tables else ""
    tables_update += ", table weights on the host" if config.keeps_tables_on_host else ""
    threads = f"threads per rank {os.environ['OMP_NUM_THREADS']}"
    log.info("%s", f"{layout.ranks} × {device_name}: {layout}, {threads}{tables_update}")
    if config.data.phases:
        log.info("%s", f"{schedule.last_step:,} steps in {config.run_path}")
        _announce_phases(job, schedule)
    else:
        log.info("%s", f"{schedule.last_step:,} steps of {config.tokens_per_step:,} tokens in {config.run_path}")
    _announce_epochs(job, schedule)
    validated = data.validation_sequences * data.config.data.seq_len
    if config.validation.every_steps and validated + data.config.data.seq_len <= config.validation.tokens:
        log.info("%s", f"Validation uses {validated:,} tokens, which is all that the data holds out.")
    if config.optimizer.warmup_steps > schedule.last_step:
        log.warning("The run ends within its %d warm-up steps (optimizer.warmup_steps).", config.optimizer.warmup_steps)
    if saved.train_state.step:
        log.info("Resuming from step %d.", saved.train_state.step)


def _announce_phases(job: Job, schedule: Schedule) -> None:
    ends = schedule.phase_ends()
    for number, data in job.data.phases.items():
        if number in ends:
            log.info(
                "%s",
                f"Phase {number} has steps of {data.config.tokens_per_step:,} tokens, until step {ends[number]:,}.",
            )
        elif number > job.start.metadata.place.phase:
            log.warning("Phase %d gets no step. Check its after_tokens.", number)


def _announce_epochs(job: Job, schedule: Schedule) -> None:
    saved, passes = job.start.metadata, dict[tuple[Path, int], float]()
    ends = set(schedule.phase_ends().values())
    for data in job.data.steps(saved.train_state.step, saved.train_state.tokens, saved.place):
        if data.step > schedule.last_step:
            break
        if data.step in ends:
            read = data.loader.order.passes(data.position + data.data.config.train.global_batch_size)
            passes |= {
                (corpus.path, len(corpus.train)): count for corpus, count in zip(data.data.corpora, read, strict=True)
            }
    for (path, tokens), count in passes.items():
        if count > 1:
            log.info("%s", f"The run takes {count:.2f} epochs over the {tokens:,} tokens of {path}.")
