"""`tune`: times layouts on this machine, and finds the fastest.

Every trial compiles, so it cannot try all combinations. It starts from the config and from `plan`'s best layout, and
then changes one setting at a time.
"""

import logging
from dataclasses import dataclass, field

import torch

from pretrain.bench.worker_group import WorkerFailed, time_steps
from pretrain.common.errors import UserError
from pretrain.config.layout import layout_for
from pretrain.config.load import as_overrides, with_changes
from pretrain.config.schema import RunConfig
from pretrain.plan import layouts, memory
from pretrain.plan.hardware import gpu_named, speeds_of
from pretrain.plan.layouts import Changes
from pretrain.plan.step_time import StepModel
from pretrain.report.table import Table
from pretrain.runtime.resources import host_memory_bytes, local_gpus
from pretrain.train.attention_kernel import why_no_flash_attn
from pretrain.train.start.preflight import require_usable_gpus

log = logging.getLogger(__name__)

# A change must save more than this share of a step to be kept, so that noise alone changes nothing.
SMALLEST_GAIN = 0.01


@dataclass
class Trial:
    changes: Changes
    # None if it failed.
    seconds: float | None = None
    failure: WorkerFailed | None = None

    @property
    def name(self) -> str:
        return " ".join(as_overrides(self.changes)) or "the config as it is"


@dataclass
class Tuner:
    config: RunConfig
    ranks: int
    steps: int
    trials: list[Trial] = field(default_factory=list)
    best: Trial | None = None

    def __post_init__(self) -> None:
        require_usable_gpus()
        if 0 < local_gpus() < self.ranks:
            raise UserError(f"--ranks is {self.ranks}, but this machine has {local_gpus()} GPUs.")
        self._gpu = torch.cuda.get_device_properties(0) if local_gpus() else None
        self._machine = memory.Machine(self._gpu.total_memory if self._gpu else None, host_memory_bytes(), self.ranks)
        self._tried: list[object] = []

    def search(self) -> Trial:
        planned = self._by_predicted_speed()
        self._try({})
        self._try(planned[0])
        if self.best is None:
            self._try(planned[-1])
        for setting in self._settings():
            start = self.best.changes if self.best else planned[-1]
            for value in setting:
                self._try(start | value)
        if self.best is None:
            raise UserError(f"Every layout failed. The first error was: {self.trials[0].failure}")
        return self.best

    def _by_predicted_speed(self) -> list[Changes]:
        """The layouts that fit. Hardware that `plan` does not know is ranked as an H800 would be."""
        speeds = speeds_of((self._gpu and gpu_named(self._gpu.name)) or "H800", None)
        assert speeds is not None

        def seconds(config: RunConfig) -> float:
            model = StepModel(config, layout_for(config, self.ranks), speeds, self.ranks, self._gpu is not None)
            return sum(model.seconds().values())

        fitting = sorted(layouts.fitting(self.config, self.ranks, self._machine), key=lambda pair: seconds(pair[1]))
        if not fitting:
            raise UserError("No layout of this run fits on this machine. `pretrain plan` shows what it needs.")
        return [changes for changes, _ in fitting]

    def _settings(self) -> list[list[Changes]]:
        settings = layouts.choices(self.config, self.ranks, self.ranks)
        if self._gpu and why_no_flash_attn(self.config, self._gpu.major) is None:
            settings.append([{"train.attention_kernel": kernel} for kernel in ("sdpa", "flash")])
        return settings

    def _try(self, changes: Changes) -> None:
        config = with_changes(self.config, changes)
        if not layouts.fits(config, self.ranks, self._machine):
            return
        layout, train = layout_for(config, self.ranks), config.train
        # Micro-batch sizes above a rank's share of the batch all come to the same.
        identity = layout, config.parallel, train.activation_checkpointing, train.attention_kernel
        if identity in self._tried:
            return
        self._tried.append(identity)
        self.trials.append(trial := Trial(layouts.differences(self.config, changes)))
        log.info("Trial %d: %s", len(self.trials), trial.name)
        try:
            trial.seconds = seconds = time_steps(config, self.ranks, self.steps)["seconds"]["median"]
        except WorkerFailed as failure:
            trial.failure = failure
            log.warning("%s", "It ran out of memory." if failure.out_of_memory else failure)
            return
        if not (self.best and self.best.seconds) or seconds < self.best.seconds * (1 - SMALLEST_GAIN):
            self.best = trial

    def table(self) -> Table:
        def cells(trial: Trial) -> list[str]:
            if trial.seconds is None:
                return ["out of memory" if trial.failure and trial.failure.out_of_memory else "failed", "–"]
            return [f"{trial.seconds:.3f}", f"{self.config.tokens_per_step / trial.seconds:,.0f}"]

        rows = [[f"{'*' if trial is self.best else ' '} {trial.name}", *cells(trial)] for trial in self.trials]
        note = f"* marks the choice. Times are medians of {self.steps} steps on random tokens, on {self.ranks} ranks."
        return Table(["  layout", "seconds per step", "tokens/s"], rows, [note])
