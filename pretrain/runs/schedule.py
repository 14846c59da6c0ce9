"""The step at which a run ends, and its learning rate at each step until then."""

import itertools

from pretrain.checkpoint.store import TrainState
from pretrain.config.schema import RunConfig
from pretrain.runs.lr_schedule import build_lr_schedule


class Schedule:
    """With a budget in tokens it follows the tokens, so a run whose batch has changed stays on the same curve."""

    def __init__(self, config: RunConfig, start: TrainState) -> None:
        self._config, self._start, budget = config, start, config.train.tokens
        self.tokens_per_step = (start.schedule_tokens_per_step if budget else 0) or config.tokens_per_step
        self._pace = config.pace
        self._length = self.last_step = config.total_steps
        if budget:
            self._length = -(-budget // self.tokens_per_step)
            self.last_step = start.step + self._pace.steps_until(budget, start.tokens)
        self._lr = build_lr_schedule(config.optimizer, self._length)
        self.stop_step = min(self.last_step, config.train.stop_at_step or self.last_step)

    def tokens(self, step: int) -> int:
        """The run's, once that step is done."""
        return self._pace.tokens_after(step - self._start.step, self._start.tokens)

    def phase_ends(self) -> dict[int, int]:
        """The last step of each phase that has steps left."""
        starts = [self._start.step + self._pace.steps_until(tokens, self._start.tokens) for tokens in self._pace.starts]
        edges = [min(max(step, self._start.step), self.last_step) for step in (*starts, self.last_step)]
        return {phase: end for phase, (start, end) in enumerate(itertools.pairwise(edges), start=1) if end > start}

    def lr(self, step: int) -> float:
        position = self.tokens(step) / self.tokens_per_step if self._config.train.tokens else step
        rate = self._lr(self._length if step >= self.last_step else position)
        since_branch, rewarm_steps = step - self._start.branched_at, self._config.optimizer.rewarm_steps
        return rate * since_branch / rewarm_steps if 0 < since_branch < rewarm_steps else rate

    def validates(self, step: int) -> bool:
        every = self._config.validation.every_steps
        return bool(every and (step % every == 0 or step == self.last_step))

    def scores_tasks(self, step: int) -> bool:
        settings = self._config.validation
        is_due = step % (settings.tasks_every_steps or 1) == 0 or step == self.last_step
        return bool(settings.tasks and self.validates(step) and is_due)
