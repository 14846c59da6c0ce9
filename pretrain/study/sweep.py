"""A sweep's work in two stages, its grids' trials and then its runs, and how much of it is done."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.config.load import config_arguments
from pretrain.config.schema import RunConfig
from pretrain.data.run_data import RunData
from pretrain.errors import UserError
from pretrain.study.index import update_index
from pretrain.study.rungs import Rung, trials_of
from pretrain.study.spec import Spec
from pretrain.study.stages import EvaluationFiles, after_training, has_diverged, is_trained, require_same_held_out_text
from pretrain.study.tuning import Score, Search, validation_loss


class Sweep:
    def __init__(self, spec: Spec, rungs: Sequence[Rung], out: Path, files: EvaluationFiles) -> None:
        self._spec, self._rungs, self.out, self._files = spec, rungs, out.absolute(), files

    def open_trials(self) -> list[RunConfig]:
        """A trial that diverged has its result."""
        return [config for config in trials_of(self._rungs) if not (is_trained(config) or has_diverged(config))]

    def searches(self) -> dict[str, Search]:
        """By the name of the rung that each is made on."""
        unsettled = {config.run_dir for config in self.open_trials()}
        return {
            rung.name: Search(
                [Score(p, None if c.run_dir in unsettled else validation_loss(c.run_path)) for p, c in rung.trials]
            )
            for rung in self._rungs
            if rung.own_trials
        }

    def runs_by_rung(self) -> dict[str, list[RunConfig]]:
        """A rung has none until its search has a winner. The winning trial is then its first seed's run."""
        points = {name: search.best.point for name, search in self.searches().items() if search.best}
        return {
            rung.name: rung.runs_at(points.get(rung.tuned_on or "", {})) if rung.tuned_on in (None, *points) else []
            for rung in self._rungs
        }

    def runs(self) -> list[RunConfig]:
        return [config for configs in self.runs_by_rung().values() for config in configs]

    def diverged_runs(self) -> list[str]:
        return [config.run_path.name for config in self.runs() if has_diverged(config)]

    def later_commands(self, config: RunConfig) -> list[list[str]]:
        return after_training(config, self._spec, self._files)

    def outstanding(self) -> dict[str, str]:
        """What is left to do for each run, and for each rung whose runs are not known yet."""
        left = {
            config.run_path.name: "done" if is_trained(config) else "diverged" if has_diverged(config) else "train"
            for config in trials_of(self._rungs)
        }
        for name, configs in self.runs_by_rung().items():
            left |= {} if configs else {name: "waits for its grid's winner"}
            for config in configs:
                stages = ["train"] * (not is_trained(config)) + [words[0] for words in self.later_commands(config)]
                left[config.run_path.name] = "diverged" if has_diverged(config) else ", ".join(stages) or "done"
        return left

    def begin(self) -> None:
        """Checks what needs the disk, and only then writes to it."""
        for config in (*trials_of(self._rungs), *self.runs()):
            require_same_held_out_text(config)
        for rung in self._rungs:
            for config in rung.example_runs()[:1]:
                if not (is_trained(config) or has_diverged(config)):
                    RunData(
                        config, shlex.join(config_arguments(rung.variant.config, [f"data.path={config.data.path}"]))
                    )
        for path in self._files:
            if path and not path.exists():
                raise UserError(
                    f"{path} does not exist. Download the evaluation data with `pretrain fetch --config ma_tiny`."
                )
        self.out.mkdir(parents=True, exist_ok=True)
        self.write_index()

    def write_index(self) -> None:
        runs = self.runs_by_rung()
        update_index(self.out, {rung.name: self._entry(rung, runs[rung.name]) for rung in self._rungs})

    def _entry(self, rung: Rung, runs: list[RunConfig]) -> dict[str, Any]:
        return {
            "variant": rung.variant.name,
            "size": rung.size,
            "baseline": rung.variant.baseline or self._spec.baseline,
            "runs": [config.run_path.name for config in runs],
            "tuned_on": rung.tuned_on,
            "trials": [{"point": point, "run": config.run_path.name} for point, config in rung.own_trials],
        }
