"""When a run ends, and its learning rate on the way."""

import math

from pretrain.checkpoint.store import TrainState
from pretrain.config.schema import RunConfig


class Schedule:
    def __init__(self, config: RunConfig, start: TrainState) -> None:
        self._settings, self._length = config.optimizer, config.total_steps
        # A budget in tokens stays one if the batch was changed on the way: the curve then follows the tokens.
        self._shift = start.tokens // config.tokens_per_step - start.step if config.train.tokens else 0
        self.last_step = self._length - self._shift
        self.stop_step = min(self.last_step, config.train.stop_at_step or self.last_step)

    def rate(self, step: int) -> float:
        """Linear warm-up, then a cosine that reaches its floor at the last step. Steps count from 1."""
        settings, place = self._settings, min(step + self._shift, self._length)
        if place <= settings.warmup_steps:
            return settings.lr * place / settings.warmup_steps
        remaining = (
            1 + math.cos(math.pi * (place - settings.warmup_steps) / (self._length - settings.warmup_steps))
        ) / 2
        return settings.lr * (settings.final_lr_ratio + (1 - settings.final_lr_ratio) * remaining)
