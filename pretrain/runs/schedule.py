"""The step at which a run ends, and its learning rate at each step until then."""

from pretrain.checkpoint.store import TrainState
from pretrain.config.schema import RunConfig
from pretrain.runs.lr_schedule import build_lr_schedule


class Schedule:
    def __init__(self, config: RunConfig, start: TrainState) -> None:
        self._lr, self._total_steps = build_lr_schedule(config.optimizer, config.total_steps), config.total_steps
        # If the batch size changed during a run with a token budget, the schedule follows the tokens and not the steps.
        self._shift = start.tokens // config.tokens_per_step - start.step if config.train.tokens else 0
        self.last_step = self._total_steps - self._shift
        self.stop_step = min(self.last_step, config.train.stop_at_step or self.last_step)

    def lr(self, step: int) -> float:
        return self._lr(min(step + self._shift, self._total_steps))
