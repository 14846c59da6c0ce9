"""Builds the learning-rate schedule from the optimizer's config."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pretrain.config.schema import CHOICES, OptimizerConfig
from pretrain.model.spec.plugins import SCHEDULE, loaded_part

# Gives the learning rate at a step. Steps count from 1 to the run's total, and may be fractional.
LRSchedule = Callable[[float], float]


@dataclass(frozen=True)
class WarmupCosine:
    """Linear warm-up, then a cosine decay that reaches its minimum at the last step."""

    peak: float
    final_ratio: float
    warmup_steps: int
    total_steps: int

    def __call__(self, step: float) -> float:
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        cosine = (1 + math.cos(math.pi * (step - self.warmup_steps) / (self.total_steps - self.warmup_steps))) / 2
        return self.peak * (self.final_ratio + (1 - self.final_ratio) * cosine)


@dataclass(frozen=True)
class WarmupStableDecay:
    """Linear warm-up, a constant rate, then a linear fall that reaches its minimum at the last step."""

    peak: float
    final_ratio: float
    warmup_steps: int
    total_steps: int
    decay_fraction: float

    def __call__(self, step: float) -> float:
        rising = step / self.warmup_steps if step < self.warmup_steps else 1.0
        left, decay_steps = self.total_steps - step, self.decay_fraction * self.total_steps
        falling = self.final_ratio + (1 - self.final_ratio) * left / decay_steps if left < decay_steps else 1.0
        return self.peak * min(rising, falling)


@dataclass(frozen=True)
class PluginSchedule:
    """It looks for the plugin only when asked for a rate, so the length of a stored run is known without it."""

    name: str
    peak: float
    warmup_steps: int
    total_steps: int

    def __call__(self, step: float) -> float:
        share_of_peak = loaded_part(SCHEDULE, self.name)
        return self.peak * float(share_of_peak(step, self.warmup_steps, self.total_steps))


def build_lr_schedule(config: OptimizerConfig, total_steps: int) -> LRSchedule:
    if config.schedule not in CHOICES[SCHEDULE].built_in:
        return PluginSchedule(config.schedule, config.lr, config.warmup_steps, total_steps)
    if config.schedule == "wsd":
        return WarmupStableDecay(
            config.lr, config.final_lr_ratio, config.warmup_steps, total_steps, config.decay_fraction
        )
    return WarmupCosine(config.lr, config.final_lr_ratio, config.warmup_steps, total_steps)
