"""Finds rises in the training loss, a step at a time. docs/explanation/safety.md gives the rule."""

import math
import re
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pretrain.runs.records import Record

# The level of the loss is the median of this many steps, and its noise comes from this many more.
LEVEL_STEPS, NOISE_STEPS = 9, 256
# A rise counts if it is above all three of a multiple of the noise, a share of the lowest level, and a number of nats.
SUDDEN, GRADUAL, SUSPECT = (8.0, 0.1, 0.1), (4.0, 0.05, 0.1), (2.5, 0.02, 0.05)
# Until the noise is known, only a rise by this share counts.
EARLY_STEPS, EARLY_SHARE = 16, 0.5
# Weights are ruined while the level is this many times what it was before the spike.
RUINED = 1.2
# After one of these changes the loss is on another scale.
NEW_SCALE = re.compile(r"after step (\d+), (data|train\.global_batch_size|model\.rope)")
# A rate that rises again takes the loss with it, so only a sudden rise counts until twice the steps of that warm-up.
REWARMING = re.compile(r"after step (\d+), optimizer\.rewarm_steps: 0 before, (\d+) after")
# A spike of fewer steps is only a hard batch.
LASTING_STEPS = 2


@dataclass
class Spike:
    # The first step with a raised loss. That is the loss of the weights which the step before it left.
    step: int
    # The lowest level before it, and the highest finite loss within it.
    before: float
    peak: float
    # None while the loss is still up.
    recovered_at: int | None = None

    @property
    def last_sound_step(self) -> int:
        return self.step - 2

    def __str__(self) -> str:
        end = f"was back by step {self.recovered_at:,}" if self.recovered_at else "has not come back"
        return f"a spike at step {self.step:,}: the loss rose from {self.before:.3f} to {self.peak:.3f}, and {end}"


class SpikeFinder:
    def __init__(self, records: Iterable[Record] = (), changes: Sequence[str] = (), rewarm_steps: int = 0) -> None:
        """`changes` are the run's, as status.json lists them. `rewarm_steps` is for a run that starts trained."""
        self.spikes: list[Spike] = []
        # Of the weights that are known to give a loss near the lowest level.
        self.last_sound_step = 0
        # Where the last spike showed as a single step's jump, if it did. It may be dated from long before.
        self.jumped_at: int | None = None
        self._new_scales = {int(found[1]) + 1 for change in changes if (found := NEW_SCALE.match(change))}
        rewarmings = [(int(found[1]), int(found[2])) for change in changes if (found := REWARMING.match(change))]
        rewarmings += [(0, rewarm_steps)] if rewarm_steps else []
        self._rewarming = [range(step + 1, step + 2 * length + LEVEL_STEPS) for step, length in rewarmings]
        self._phase = 1
        self._recent: deque[float] = deque(maxlen=LEVEL_STEPS)
        self._differences: deque[float] = deque(maxlen=NOISE_STEPS)
        self._lowest, self._noise, self.steps_in_spike = math.inf, 0.0, 0
        for record in records:
            self.add(record)

    @property
    def ongoing(self) -> Spike | None:
        return self.spikes[-1] if self.spikes and self.spikes[-1].recovered_at is None else None

    @property
    def lasting(self) -> Spike | None:
        return self.ongoing if self.steps_in_spike >= LASTING_STEPS else None

    def times_its_best(self) -> float:
        """How many times its level before the spike the loss now is. It is 1 outside a spike."""
        if self.ongoing is None:
            return 1.0
        return statistics.median(list(self._recent)[-min(self.steps_in_spike, 3) :]) / max(self.ongoing.before, 1.0)

    def add(self, record: Record) -> None:
        if "loss" not in record or "step" not in record:
            return
        step, loss = record["step"], record["loss"]
        is_new_scale, self._phase = (
            step in self._new_scales or record.get("phase", 1) != self._phase,
            record.get("phase", 1),
        )
        if is_new_scale and (self.steps_in_spike < LASTING_STEPS or self.times_its_best() <= RUINED):
            self._start_anew(step)
        if loss is None or not math.isfinite(loss):
            return  # the update was skipped, so the weights are those of the next step that has a loss
        previous = self._recent[-1] if self._recent else loss
        self._recent.append(loss)
        level, spike = statistics.median(self._recent), self.ongoing
        if not spike and any(step in steps for steps in self._rewarming):
            self._lowest = level
        if spike:
            spike.peak, self.steps_in_spike = max(spike.peak, loss), self.steps_in_spike + 1
            if not (self._is_raised(level, GRADUAL) or self._is_raised(loss, GRADUAL)):
                spike.recovered_at = step
        elif self._is_raised(loss, SUDDEN) or self._is_raised(level, GRADUAL):
            self._begin_spike(min(self.last_sound_step + 2, step))
            self.steps_in_spike, self.jumped_at = 1, step if self._is_raised(loss, SUDDEN) else None
        elif not self._is_raised(level, SUSPECT):
            self._note_difference(loss - previous, step)
            self._lowest = level if len(self._recent) < LEVEL_STEPS else min(self._lowest, level)
            # The median lags a rise, so this step's own loss must be low too.
            if not self._is_raised(loss, GRADUAL):
                self.last_sound_step = step - 1

    def _begin_spike(self, step: int) -> None:
        """One with no sound step since the last is a part of that."""
        if self.spikes and self.spikes[-1].step >= step:
            self.spikes[-1].peak, self.spikes[-1].recovered_at = max(self.spikes[-1].peak, *self._recent), None
        else:
            self.spikes.append(Spike(step, self._lowest, max(self._recent)))

    def _start_anew(self, step: int) -> None:
        if spike := self.ongoing:
            spike.recovered_at = step
        self._recent.clear()
        self._differences.clear()
        self._lowest, self._noise = math.inf, 0.0

    def _is_raised(self, loss: float, bounds: tuple[float, float, float]) -> bool:
        noises, share, nats = bounds
        if len(self._differences) < EARLY_STEPS:
            share = EARLY_SHARE
        rise = loss - self._lowest
        return rise > max(share * self._lowest, nats) and rise > noises * self._noise

    def _note_difference(self, difference: float, step: int) -> None:
        """The noise is one step's standard deviation. Differences between neighbours leave the trend out."""
        self._differences.append(difference)
        if len(self._differences) == EARLY_STEPS or (len(self._differences) > EARLY_STEPS and step % EARLY_STEPS == 0):
            middle = statistics.median(self._differences)
            # For normal noise, that median is 0.95 standard deviations.
            self._noise = statistics.median(abs(seen - middle) for seen in self._differences) / 0.95
