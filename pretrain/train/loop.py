"""The training loop, from a checkpoint or from initialisation until the run ends, rewinds or is amended."""

import dataclasses
import functools
import itertools
import logging
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pretrain.checkpoint.store import CheckpointMetadata
from pretrain.common.errors import UserError
from pretrain.config.schema import RunConfig
from pretrain.data.phases import StepData, validation_text
from pretrain.data.prefetch import prefetch
from pretrain.model.token_classes import TokenClasses
from pretrain.plan.flops import size_of
from pretrain.runs.amending import amended
from pretrain.runs.branch import require_still_there
from pretrain.runs.metrics import Metrics
from pretrain.runs.outliers import Outliers
from pretrain.runs.rewinds import Trouble, trouble_of
from pretrain.runs.schedule import Schedule
from pretrain.runs.spikes import SpikeFinder
from pretrain.runtime.signals import STOP_COMMAND
from pretrain.runtime.waiting import OwnTime
from pretrain.train import state
from pretrain.train.async_save import AsyncSaver
from pretrain.train.carried import carried_files
from pretrain.train.job import EXIT_FILE_VARIABLE, Job
from pretrain.train.likelihoods import Examiner
from pretrain.train.orders import order_for
from pretrain.train.profiling import Profiler
from pretrain.train.start.init_from import initial_model
from pretrain.train.start.merged_tokens import token_classes_of
from pretrain.train.step_log import Report, StepLog
from pretrain.train.trainer import IndexedBatch, StepResult, Trainer
from pretrain.train.validation import validate

log = logging.getLogger(__name__)

PREFETCHED_STEPS = 2
# How long a failing rank lets the tables' update run on before it reports its error.
DRAIN_SECONDS = 10


class Loop:
    def __init__(self, job: Job, trainer: Trainer, own_time: OwnTime, is_trained: bool) -> None:
        """`is_trained` says whether an earlier loop has used the trainer."""
        self._job, self._config, self._trainer, self._directory = job, job.config, trainer, job.directory
        self._state, self._place = job.start.metadata.train_state, job.start.metadata.place
        self._schedule, self._outliers = Schedule(job.config, self._state), Outliers(job.start.metadata.recent)
        self._finder: SpikeFinder = self._trainer.groups.from_rank_0(job.directory and job.directory.finder)
        self._profiler = Profiler(job.config, dist.get_rank())
        self._load(is_trained)
        tokenizer = job.data.first.tokenizer_folder
        classes = token_classes_of(job.config, job.start.checkpoint, tokenizer) if job.directory else None
        trainer.model.decoder.token_classes = TokenClasses(trainer.groups.from_rank_0(classes))
        self._saver = AsyncSaver(job, carried_files(job, classes), trainer.groups.saving)
        self._saved_at, self._save_owed = time.monotonic(), False
        self._metrics, self._validation_put_off = None, False
        self._stop_signal = 0
        self._goes_on_with: RunConfig | None = None
        scores = self._validate() if job.start.validates_first else None
        if directory := job.directory:
            directory.update_status(size=size_of(job.config)._asdict())
            if scores:
                directory.disk.patiently(lambda: directory.add_validation(self._state, scores))
                log.info("Step %d has the validation loss %.4f.", self._state.step, scores["val_loss"])
            steps = self._state.step + 1, self._schedule.stop_step
            self._metrics = Metrics(job.config, directory.start_wandb(), directory.disk, *steps)
        self._log = StepLog(job, trainer, own_time)

    def _load(self, is_trained: bool) -> None:
        model, start = self._trainer.model, self._job.start
        if start.checkpoint:
            try:
                state.load_checkpoint(model, checkpoint := Path(start.checkpoint), self._state.updates)
            except BaseException:  # as torch's CheckpointException is
                if start.metadata.branch and not checkpoint.is_relative_to(self._config.run_path):
                    require_still_there(checkpoint)  # its parent may be training, and pruning
                raise
            return
        if is_trained:
            state.forget_training(model)
        if folder := initial_model(self._config):
            state.import_weights(model, folder, self._config.seed)
        else:
            state.initialize_weights(model, self._config.seed)

    def run(self) -> RunConfig | None:
        """Returns the config with which to open the run again, if it goes on."""
        model = self._trainer.model
        try:
            self._train()
        finally:
            for tables in model.tables:
                tables.update.worker.drain(DRAIN_SECONDS)
        self._job.allow_for_start_up()
        model.wait()
        self._saver.wait()
        if self._directory and self._metrics:
            self._metrics.close()
            if not self._goes_on_with:
                self._conclude()
            self._directory.finish_wandb()
        return self._goes_on_with

    def _train(self) -> None:
        timed = self._trainer.timer.phase
        with closing(
            prefetch(self._read, self._steps(), workers=1, depth=PREFETCHED_STEPS, wait_on_close=False)
        ) as batches:
            while self._state.step < self._schedule.stop_step and not (self._stop_signal or self._goes_on_with):
                step = self._state.step + 1
                with self._profiler.around(step):
                    with timed("data"):
                        data, batch = next(batches)
                    self._enter(data)
                    is_outlier = self._outliers.is_outlier if self._config.optimizer.skip_spikes else None
                    result = self._trainer.step(batch, self._schedule.lr(step), self._report, is_outlier)
                report = Report(*result.reports.max(axis=0).tolist())
                self._job.watchdog.heartbeat(self._config.train.stall_minutes)
                self._stop_signal = int(report.signal_number)
                if trouble := self._record(data, result, batch):
                    self._go_back(trouble)
                elif report.has_request and not self._stop_signal:
                    self._obey()
                if not trouble:
                    with timed("saving"):
                        self._save_if_due(bool(report.save_overdue))
            # Loading is collective, so a job that goes on must finish all that it has begun.
            for _ in batches if self._goes_on_with else ():
                pass

    def _steps(self) -> Iterator[StepData]:
        steps = self._job.data.steps(self._state.step, self._state.tokens, self._place)
        left = itertools.islice(steps, max(self._schedule.stop_step - self._state.step, 0))
        return itertools.takewhile(lambda _: not self._goes_on_with, left)

    def _read(self, data: StepData) -> tuple[StepData, IndexedBatch]:
        groups, size = self._trainer.groups, data.data.config.train.global_batch_size
        batch = data.loader.batch(data.position, size, self._job.layouts[data.place.phase], groups.data.rank())
        return data, self._trainer.index(batch, groups.loading)

    def _enter(self, data: StepData) -> None:
        if data.place.phase != self._place.phase:
            phase, layout = data.data.config, self._job.layouts[data.place.phase]
            sequences = f"{phase.train.global_batch_size:,} sequences of {phase.data.seq_len:,} tokens"
            log.info("Phase %d begins with step %d: %s, %s.", data.place.phase, data.step, sequences, layout)
            self._outliers = Outliers()
            self._job.allow_for_start_up()
            before = self._job.data.phases[self._place.phase].config, self._job.layouts[self._place.phase]
            if (phase.data.seq_len, layout.micro_batch_size) != (before[0].data.seq_len, before[1].micro_batch_size):
                # After eight shapes torch would stop compiling, without a word.
                torch.compiler.reset()
        self._place = data.place

    def _report(self) -> Report:
        minutes = self._config.checkpoint.every_minutes
        return self._log.report(save_overdue=bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes))

    def _record(self, data: StepData, result: StepResult, batch: IndexedBatch) -> Trouble | None:
        before, seconds = self._state, self._log.lap()
        self._state = now = dataclasses.replace(
            before,
            step=data.step,
            tokens=data.tokens,
            updates=before.updates + (not result.skipped),
            skipped_in_a_row=before.skipped_in_a_row + 1 if result.has_overflowed else 0,
            train_seconds=before.train_seconds + seconds * (before != self._job.start.metadata.train_state),
            schedule_tokens_per_step=self._schedule.tokens_per_step,
        )
        record = self._log.record(data, result, now, self._schedule.lr(now.step), seconds) | {"tables": batch.usage}
        self._outliers.add(result.loss, result.grad_norm)
        spike, was_lasting = self._finder.ongoing, self._finder.lasting
        self._finder.add(record)
        trouble = trouble_of(self._config, self._finder, now, data.batch, now.step == self._schedule.last_step)
        if self._schedule.validates(now.step) and not trouble:
            # After a stop signal there may be time only for the save, so the next launch validates this step.
            self._validation_put_off = bool(0 < self._stop_signal < STOP_COMMAND and self._config.checkpoint.keep)
            record |= {} if self._validation_put_off else self._validate()
            self._log.restart_clocks()
        if self._metrics and self._directory:
            self._directory.lock.require_held()
            self._metrics.add(record, is_complete=not self._validation_put_off)
            if self._finder.ongoing is not spike:
                self._directory.update_status()
            if self._finder.lasting and not was_lasting:
                self._directory.announce_spike(self._finder.lasting)
        if result.has_overflowed:
            cause = "gradient" if math.isfinite(result.loss) else "loss"
            log.warning("Step %d was skipped: its %s is not finite.", now.step, cause)
        elif result.is_outlier:
            figures = now.step, result.loss, result.grad_norm
            log.warning("Step %d was skipped as an outlier: its loss is %.3f, and its gradient norm %.3g.", *figures)
        return trouble

    def _validate(self) -> dict[str, Any]:
        job, phase = self._job, self._place.phase
        data, layout = job.data.phases[phase], job.layouts[phase]
        scores = validate(self._trainer, data, layout, job.watchdog.heartbeat)
        if self._schedule.scores_tasks(self._state.step):
            job.allow_for_start_up()
            examiner = Examiner(self._trainer, layout, data.config.data.seq_len, job.watchdog.heartbeat)
            scores["tasks"] = examiner.scores(job.scorer)
        return scores | {"val_text": validation_text(job.data, phase)}

    def _go_back(self, trouble: Trouble) -> None:
        """If the run must stop instead, rank 0 ends the job while the others wait for it."""
        self._job.allow_for_start_up()
        self._saver.wait()
        if self._directory and self._metrics:
            self._metrics.sync()
            try:
                self._directory.rewind(trouble)
            except UserError:
                self._metrics.close()
                raise
            self._job.watchdog.excuse()
        self._goes_on_with = self._config

    def _obey(self) -> None:
        self._job.allow_for_start_up()
        order = self._trainer.groups.from_rank_0(
            self._directory and order_for(self._job, self._trainer.device, self._metadata(), self._schedule.stop_step)
        )
        files = self._profiler.add(order.profile_steps, order.profile_ranks)
        if order.amendment:
            self._goes_on_with = amended(self._config, order.amendment, self._job.start.metadata.rewinds)
        if self._directory:
            self._directory.requests.answer(error=order.refusal, files=files, step=self._state.step)

    def _save_if_due(self, is_overdue: bool) -> None:
        step, settings = self._state.step, self._config.checkpoint
        if not settings.keep:
            return
        # A routine save waits for a step whose gradient was finite.
        self._save_owed |= bool(settings.every_steps and step % settings.every_steps == 0)
        routine = (self._save_owed or is_overdue) and not self._state.skipped_in_a_row
        stopping = bool(self._stop_signal or step == self._schedule.stop_step)
        if routine or stopping or self._goes_on_with or settings.is_milestone(step):
            if self._metrics:
                self._metrics.sync()
            self._saver.start(functools.partial(state.host_state, self._trainer.model), self._metadata(), stopping)
            self._saved_at, self._save_owed = time.monotonic(), False

    def _metadata(self) -> CheckpointMetadata:
        corpora = self._job.data.phases[self._place.phase].corpus_fingerprints
        return dataclasses.replace(
            self._job.start.metadata,
            train_state=self._state,
            place=self._place,
            corpora=corpora,
            recent=self._outliers.recent,
        )

    def _conclude(self) -> None:
        assert self._directory
        step, stop_step, run = self._state.step, self._schedule.stop_step, self._config.run_path
        is_cut_short = self._stop_signal != STOP_COMMAND and (step < stop_step or self._validation_put_off)
        outcome = self._directory.conclude(self._state, was_interrupted=is_cut_short)
        if outcome == "finished":
            text = f"Finished {step} steps in {run}."
        elif outcome == "stopped" and step == stop_step:
            text = f"Stopped at step {step}, as set by train.stop_at_step."
        else:
            name = "`pretrain stop`" if self._stop_signal == STOP_COMMAND else signal.Signals(self._stop_signal).name
            text = f"Stopped at step {step} on {name}. Run the same command again to resume."
        log.info("%s", text)
        is_requeued = outcome == "interrupted" and EXIT_FILE_VARIABLE in os.environ
        self._directory.events.add("interruption" if is_requeued else "end", text, step=step, state=outcome)
