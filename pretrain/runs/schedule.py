"""The step at which a run ends, and its learning rate at each step until then."""

from pretrain.checkpoint.store import TrainState
from pretrain.config.schema import RunConfig
from pretrain.runs.lr_schedule import build_lr_schedule


class Schedule:
    """With a budget in tokens it follows the tokens, so a run whose batch has changed stays on the same curve."""

    def __init__(self, config: RunConfig, start: TrainState) -> None:
        self._config, self._start, budget = config, start, config.train.tokens
        self.tokens_per_step = (start.schedule_tokens_per_step if budget else 0) or config.tokens_per_step
        self._length = self.last_step = config.total_steps
        if budget:
            self._length = -(-budget // self.tokens_per_step)
            self.last_step = start.step - (start.tokens - budget) // config.tokens_per_step
        self._lr = build_lr_schedule(config.optimizer, self._length)
        self.stop_step = min(self.last_step, config.train.stop_at_step or self.last_step)

    def lr(self, step: int) -> float:
        if step >= self.last_step:
            return self._lr(self._length)
        tokens = self._start.tokens + (step - self._start.step) * self._config.tokens_per_step
        return self._lr(tokens / self.tokens_per_step if self._config.train.tokens else step)

    def validates(self, step: int) -> bool:
        every = self._config.validation.every_steps
        return bool(every and (step % every == 0 or step == self.last_step))
