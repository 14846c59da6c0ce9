"""The training loop, from a checkpoint or from initialisation to the last step."""

import logging
import math
import signal
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pretrain.checkpoint.store import Branch, CheckpointMetadata, TrainState
from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.data.prefetch import prefetch
from pretrain.data.run_data import RunData
from pretrain.data.tokenizer import read_files
from pretrain.hf.folder.companions import inherited_files
from pretrain.parallel.device import Device, compute_dtype
from pretrain.parallel.groups import ProcessGroups
from pretrain.parallel.timer import OTHER
from pretrain.plan.flops import flops_per_token, size_of
from pretrain.plan.hardware import peak_flops
from pretrain.runs.branch import require_still_there
from pretrain.runs.directory import RunDirectory, Start
from pretrain.runs.metrics import Metrics
from pretrain.runs.schedule import Schedule
from pretrain.runs.wandb_log import WandbLog
from pretrain.runtime.signals import STOP_COMMAND, StopRequest
from pretrain.runtime.watchdog import Watchdog
from pretrain.train import state
from pretrain.train.async_save import AsyncSaver
from pretrain.train.attention_kernel import kernel_remarks
from pretrain.train.start.init_from import initial_model
from pretrain.train.trainer import IndexedBatch, StepResult, Trainer
from pretrain.train.validation import validate

log = logging.getLogger(__name__)

PREFETCHED_STEPS = 2
PHASES = ("data", "rows", "backbone", "table_update", "saving", OTHER)
# How long a failing rank lets the tables' update run on before it reports its error.
DRAIN_SECONDS = 10


@dataclass(frozen=True)
class Job:
    """What the start-up checks hand to the loop."""

    config: RunConfig
    layout: Layout
    run_data: RunData
    device: Device
    watchdog: Watchdog
    stop: StopRequest
    # None except on rank 0.
    directory: RunDirectory | None
    start: Start
    train_state: TrainState


class RankSummary(NamedTuple):
    """Each field is the maximum over the ranks."""

    signal_number: int
    save_overdue: int
    peak_device_bytes: int
    peak_host_bytes: int


class Loop:
    def __init__(self, job: Job) -> None:
        self._job, self._config, self._train_state = job, job.config, job.train_state
        self._schedule, self._flops_per_token = Schedule(job.config, job.train_state), flops_per_token(job.config)
        self._groups = ProcessGroups(job.layout, job.config.model.architecture.num_kv_heads)
        self._trainer = Trainer(job.config, self._groups, job.device)
        if job.directory:
            for remark in kernel_remarks(job.config, job.device, compute_dtype(job.config)):
                log.info("%s", remark)
            job.directory.update_status(size=size_of(job.config)._asdict())
        if job.start.checkpoint:
            self._load(Path(job.start.checkpoint))
        elif folder := initial_model(job.config):
            state.import_weights(self._trainer.model, folder, job.config.seed)
        else:
            state.initialize_weights(self._trainer.model, job.config.seed)
        self._saver = AsyncSaver(job.config.run_path, job.directory, self._carried_files(), self._groups.saving)
        self._saved_at, self._save_owed = time.monotonic(), False
        self._metrics, self._validation_put_off = None, False
        scores = self._validate() if job.start.validates_first else None
        if job.directory:
            if scores:
                job.directory.add_validation(job.train_state, scores)
                log.info("Step %d has the validation loss %.4f.", job.train_state.step, scores["val_loss"])
            wandb = WandbLog(job.config, job.directory.id, job.directory.records(), job.directory.branch)
            self._metrics = Metrics(job.config, wandb, job.train_state.step + 1, self._schedule.stop_step)

        self._step_started = time.perf_counter()

    def _carried_files(self) -> dict[str, bytes]:
        """What each checkpoint holds for an export's sake. It is read now, since it may be edited during the run."""
        if self._job.directory is None:
            return {}
        folder, start = self._job.run_data.tokenizer_folder, self._job.start
        files = {f"tokenizer/{name}": content for name, content in (read_files(folder) if folder else {}).items()}
        return files | inherited_files(self._config, Path(start.checkpoint) if start.checkpoint else None)

    def _load(self, checkpoint: Path) -> None:
        try:
            state.load_checkpoint(self._trainer.model, checkpoint, self._train_state.updates)
        except BaseException:  # as torch's CheckpointException is
            if self._job.start.branch and not checkpoint.is_relative_to(self._config.run_path):
                require_still_there(checkpoint)  # its parent may be training, and pruning
            raise

    def run(self) -> None:
        model = self._trainer.model
        try:
            stop_signal = self._train()
        finally:
            for tables in model.tables:
                tables.update.worker.drain(DRAIN_SECONDS)
        self._job.watchdog.heartbeat()
        model.wait()
        self._saver.wait()
        self._finish(stop_signal)

    def _train(self) -> int:
        """Returns the number of the signal that stopped the run, or 0."""
        timed, stop_signal = self._trainer.timer.phase, 0
        self._restart_clocks()
        with closing(self._training_batches()) as batches:
            while self._train_state.step < self._schedule.stop_step and not stop_signal:
                step = self._train_state.step + 1
                with self._profiled(step):
                    with timed("data"):
                        batch = next(batches)
                    result = self._trainer.step(batch, self._schedule.lr(step), self._own_summary)
                summary = RankSummary(*result.maxima)
                self._job.watchdog.heartbeat(self._config.train.stall_minutes)
                stop_signal = summary.signal_number
                self._record(result, summary, batch.usage)
                self._handle_skip(result)
                with timed("saving"):
                    self._save_if_due(summary)
        return stop_signal

    def _training_batches(self) -> Generator[IndexedBatch, None, None]:
        size, first = self._config.train.global_batch_size, self._job.run_data.position(self._train_state.tokens)
        starts = range(first, first + (self._schedule.stop_step - self._train_state.step) * size, size)

        def load(start: int) -> IndexedBatch:
            batch = self._job.run_data.train.batch(start, size, self._job.layout, self._groups.data.rank())
            return self._trainer.index(batch, self._groups.loading)

        # After a stop, this rank's loader may be in a collective that the others have cancelled.
        return prefetch(load, starts, workers=1, depth=PREFETCHED_STEPS, wait_on_close=False)

    def _own_summary(self) -> RankSummary:
        minutes = self._config.checkpoint.every_minutes
        overdue = bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes)
        return RankSummary(self._job.stop.signal_number, overdue, *self._job.device.peak_bytes())

    def _restart_clocks(self) -> None:
        """Leaves the time since the last step out of the next one's."""
        self._job.device.synchronize()
        self._trainer.timer.take()
        self._step_started = time.perf_counter()

    def _record(self, result: StepResult, summary: RankSummary, usage: dict[str, dict[str, float]]) -> None:
        config, before = self._config, self._train_state
        seconds, ended = dict.fromkeys(PHASES, 0.0) | self._trainer.timer.take(), time.perf_counter()
        wall_seconds, self._step_started = ended - self._step_started, ended
        self._train_state = now = TrainState(
            step=before.step + 1,
            tokens=before.tokens + config.tokens_per_step,
            updates=before.updates + (not result.skipped),
            skipped_in_a_row=before.skipped_in_a_row + 1 if result.skipped else 0,
            train_seconds=before.train_seconds + wall_seconds * (before != self._job.train_state),
            schedule_tokens_per_step=self._schedule.tokens_per_step,
        )
        speed = config.tokens_per_step / wall_seconds
        # The count of FLOPs has gradients that a frozen backbone never computes.
        peak = None if config.train.freeze_backbone else peak_flops(config, self._job.device.name)
        record = {
            "step": now.step,
            "tokens": now.tokens,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": self._schedule.lr(now.step),
            "tokens_per_second": round(speed, 1),
            "table_grad_norm": result.table_grad_norm if self._trainer.model.tables else None,
            "tables": usage,
            "skipped": result.skipped,
            "mfu": round(speed * self._flops_per_token / (peak * self._job.layout.ranks), 4) if peak else None,
            "peak_device_bytes": summary.peak_device_bytes,
            "peak_host_bytes": summary.peak_host_bytes,
            "seconds": {name: round(value, 5) for name, value in seconds.items()},
            "train_seconds": round(now.train_seconds, 3),
        }
        if result.auxiliary_loss:
            record["auxiliary_loss"] = result.auxiliary_loss
        if result.loads:
            record |= result.loads._asdict()
        if self._schedule.validates(now.step):
            # After a stop signal there may be time only for the save, so the next launch validates this step.
            self._validation_put_off = bool(0 < summary.signal_number < STOP_COMMAND and config.checkpoint.keep)
            record |= {} if self._validation_put_off else self._validate()
            self._restart_clocks()
        if self._metrics and self._job.directory:
            self._job.directory.lock.require_held()
            self._metrics.add(record, is_complete=not self._validation_put_off)
            self._job.directory.note_step(record)

    def _validate(self) -> dict[str, Any]:
        return validate(self._trainer, self._job.run_data, self._job.layout, self._job.watchdog.heartbeat)

    def _handle_skip(self, result: StepResult) -> None:
        step, streak = self._train_state.step, self._train_state.skipped_in_a_row
        if result.skipped:
            cause = "gradient" if math.isfinite(result.loss) else "loss"
            log.warning("Step %d was skipped: its %s is not finite.", step, cause)
        if streak >= self._config.train.max_skipped_steps:
            self._saver.wait()
            if not (self._job.directory and self._metrics):
                threading.Event().wait()  # rank 0 ends the job
                return
            self._metrics.close()
            symptom = f"{streak} steps in a row had a gradient that is not finite, so it stops without saving"
            raise self._job.directory.diverged(step, symptom)

    def _save_if_due(self, summary: RankSummary) -> None:
        self._saver.raise_if_failed()
        train_state, settings = self._train_state, self._config.checkpoint
        if not settings.keep:
            return
        # A routine save waits for a step that was not skipped.
        self._save_owed |= bool(settings.every_steps and train_state.step % settings.every_steps == 0)
        routine = (self._save_owed or summary.save_overdue) and not train_state.skipped_in_a_row
        stopping = summary.signal_number or train_state.step == self._schedule.stop_step
        if routine or stopping or settings.is_milestone(train_state.step):
            if self._metrics:
                self._metrics.sync()
            start, corpora = self._job.start, self._job.run_data.corpus_fingerprints
            branch = Branch(**start.branch) if start.branch else None
            metadata = CheckpointMetadata(train_state, self._config, start.origin, start.changes, branch, corpora)
            copies = not self._config.keeps_tables_on_host
            self._saver.start(lambda: state.host_state(self._trainer.model, copy=copies), metadata, bool(stopping))
            if not copies:  # a second copy of such tables may not fit, so training waits until they are written
                self._saver.wait()
            self._saved_at, self._save_owed = time.monotonic(), False

    @contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        if step not in self._config.monitor.profile_steps or not self._job.directory:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        (self._config.run_path / "profiles").mkdir(exist_ok=True)
        profile.export_chrome_trace(str(self._config.run_path / "profiles" / f"step-{step:08d}.json"))

    def _finish(self, stop_signal: int) -> None:
        if not (self._metrics and self._job.directory):
            return
        step = self._train_state.step
        self._metrics.close()
        is_cut_short = stop_signal != STOP_COMMAND and (step < self._schedule.stop_step or self._validation_put_off)
        outcome = self._job.directory.conclude(self._train_state, was_interrupted=is_cut_short)
        if outcome == "finished":
            log.info("Finished %d steps in %s.", step, self._config.run_path)
        elif outcome == "stopped" and step == self._schedule.stop_step:
            log.info("Stopped at step %d, as set by train.stop_at_step.", step)
        else:
            name = "`pretrain stop`" if stop_signal == STOP_COMMAND else signal.Signals(stop_signal).name
            log.info("Stopped at step %d on %s. Run the same command again to resume.", step, name)
