"""The runs that a sweep file stands for."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.common.errors import UserError
from pretrain.config.load import load_config
from pretrain.config.schema import RunConfig
from pretrain.study import grid
from pretrain.study.annealing import last_stable_step, with_milestones
from pretrain.study.grid import Point
from pretrain.study.spec import Size, Spec, Variant, folder_name

MAX_RUNS = 10_000


class Trial(NamedTuple):
    """A point of a grid, trained with the variant's first seed."""

    point: Point
    config: RunConfig


@dataclass(frozen=True)
class Rung:
    """One variant at one size and budget. Without a ladder, a variant has one rung."""

    variant: Variant
    size: str | None
    tokens: int | None
    # The config of each seed, at a point of the grid.
    runs_at: Callable[[Point], list[RunConfig]]
    # The search that chooses its point, which may be another rung's. Empty without a grid.
    trials: Sequence[Trial] = ()
    tuned_on: str | None = None
    # With `anneal`, the same for the size's longest budget, if that is another one.
    trunks_at: Callable[[Point], list[RunConfig]] | None = None

    @property
    def name(self) -> str:
        return f"{self.variant.name}, {self.size}, {self.tokens:,} tokens" if self.size else self.variant.name

    @property
    def own_trials(self) -> Sequence[Trial]:
        """Empty if the search is another rung's."""
        return self.trials if self.tuned_on == self.name else ()

    def example_runs(self) -> list[RunConfig]:
        """At the grid's first point, for what must be known before there is a winner."""
        return self.runs_at(self.trials[0].point if self.trials else {})


def rungs_of(
    spec: Spec,
    folder: Path,
    out: Path,
    overrides: Sequence[str] = (),
    place: Callable[[RunConfig], RunConfig] = lambda config: config,
) -> list[Rung]:
    """Every config is checked here, before anything trains. `folder` is the sweep file's."""
    builders = [_VariantRuns(spec, variant, folder, out, overrides, place) for variant in spec.variants]
    if (count := sum(builder.count() for builder in builders)) > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, but a sweep has at most {MAX_RUNS:,} runs.")
    return [rung for builder in builders for rung in builder.rungs()]


def trials_of(rungs: Sequence[Rung]) -> list[RunConfig]:
    return [trial.config for rung in rungs for trial in rung.own_trials]


class _VariantRuns:
    def __init__(
        self,
        spec: Spec,
        variant: Variant,
        folder: Path,
        out: Path,
        overrides: Sequence[str],
        place: Callable[[RunConfig], RunConfig],
    ) -> None:
        self._spec, self._variant, self._out, self._overrides, self._place = spec, variant, out, overrides, place
        self._file = str(folder / variant.config) if (folder / variant.config).is_file() else variant.config
        steps = [(size, tokens) for size in spec.ladder or () for tokens in dict.fromkeys(size.tokens)]
        self._steps: list[tuple[Size | None, int | None]] = [*steps[: 1 if variant.first_rung_only else None]]
        self._steps = self._steps or [(None, None)]
        config = self._config(*self._steps[0], {})
        self._seeds = list(dict.fromkeys(variant.seeds or spec.seeds or [config.seed]))
        self._axes = grid.axes_of(spec, variant, config)
        if spec.has_grid and not config.validation.every_steps:
            raise UserError("A grid chooses by validation loss, so validation.every_steps must not be 0.")
        self._refuse_overrides_without_effect()
        self._refuse_overriding_sizes()

    def count(self) -> int:
        searches = len({size and size.name for size, _ in self._steps if not (size and size.rates_from)})
        return searches * (math.prod(map(len, self._axes.values())) - 1) + len(self._steps) * len(self._seeds)

    def rungs(self) -> Iterator[Rung]:
        points, tuned = grid.points_of(self._axes), dict[str | None, Rung]()
        for size, tokens in self._steps:
            runs_at = functools.partial(self._runs, size, tokens)
            longest = self._annealed_budgets(size)[-1:]
            trunks_at = functools.partial(self._runs, size, longest[0]) if longest not in ([], [tokens]) else None
            rung = Rung(self._variant, size.name if size else None, tokens, runs_at, trunks_at=trunks_at)
            if rung.size not in tuned:
                trials = [Trial(point, runs_at(point)[0]) for point in points]
                _require_equal_budgets(trials)
                searching = dataclasses.replace(rung, trials=trials, tuned_on=rung.name if trials else None)
                tuned[rung.size] = tuned[size.rates_from] if size and size.rates_from else searching
                searching.example_runs()  # checks the size's settings
            yield dataclasses.replace(rung, trials=tuned[rung.size].trials, tuned_on=tuned[rung.size].tuned_on)

    def _runs(self, size: Size | None, tokens: int | None, point: Point) -> list[RunConfig]:
        config, budgets = self._config(size, tokens, point), self._annealed_budgets(size)
        config = with_milestones(config, self._spec.eval.steps if self._spec.eval else ())
        if [tokens] == budgets[-1:]:
            config = with_milestones(
                config, [last_stable_step(self._config(size, budget, point)) for budget in budgets[:-1]]
            )
        parts = [folder_name(self._variant.name), *([folder_name(size.name), f"{tokens}tokens"] if size else [])]
        stem = "-".join([*parts, grid.point_folder(point)] if point else parts)
        return [
            self._place(
                config.model_copy(update={"seed": seed, "run_dir": f"{self._out.absolute() / stem}-seed{seed}"})
            )
            for seed in self._seeds
        ]

    def _annealed_budgets(self, size: Size | None) -> list[int]:
        return sorted(tokens for other, tokens in self._steps if self._spec.anneal and other is size and tokens)

    def _config(self, size: Size | None, tokens: int | None, point: Point) -> RunConfig:
        """From the most general settings to the most particular."""
        last = grid.settings_of(point) | ({"train.tokens": tokens} if tokens else {})
        last |= {"validation.test_split": True} if self._spec.has_grid else {}
        particular = [line for given in (size.set if size else {}, self._variant.set, last) for line in _lines(given)]
        return load_config(self._file, [*_lines(self._spec.set), *self._overrides, *particular])

    def _refuse_overrides_without_effect(self) -> None:
        decided = dict.fromkeys(grid.settings_of(self._axes), "grid")
        decided |= {"seed": "seeds"} if self._variant.seeds or self._spec.seeds else {}
        decided |= {"train.tokens": "ladder", "train.steps": "ladder"} if self._spec.ladder else {}
        for key in (override.partition("=")[0].strip() for override in self._overrides):
            if key in decided:
                raise UserError(
                    f"This sweep lists its own {decided[key]}, so --set {key} would have no effect. Change the "
                    f"{decided[key]} in the sweep file."
                )

    def _refuse_overriding_sizes(self) -> None:
        later = {"grid": set(grid.settings_of(self._axes)), "set": grid.dotted_keys(self._variant.set)}
        sizes = {size.name: size for size, _ in self._steps if size}
        for size, (place, keys) in itertools.product(sizes.values(), later.items()):
            if len(sizes) > 1 and (shared := keys & grid.dotted_keys(size.set)):
                raise UserError(
                    f"The ladder's size {size.name} sets {min(shared)}, but the {place} of {self._variant.name} would "
                    "override it. Remove one of the two."
                )


def _require_equal_budgets(trials: Sequence[Trial]) -> None:
    budgets = [config.total_tokens for _, config in trials]
    if trials and max(budgets) - min(budgets) >= max(config.tokens_per_step for _, config in trials):
        raise UserError(
            f"The grid's runs would train on {min(budgets):,} to {max(budgets):,} tokens, so the longest would win. "
            "To search the batch size, set train.tokens instead of train.steps."
        )


def _lines(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]
