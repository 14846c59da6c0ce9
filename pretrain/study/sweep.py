"""A sweep's work in two stages, its grids' trials and then its runs, and how much of it is done."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.cluster.checks import try_plugins
from pretrain.common.errors import UserError
from pretrain.config.load import config_arguments
from pretrain.config.plugin_digest import syntax_digest
from pretrain.config.plugin_files import EXPORTED_PREFIX, PLUGINS_FOLDER, read_plugins
from pretrain.config.schema import RunConfig
from pretrain.data.phases import PhasedData
from pretrain.runs.branch import check_branch, starts_as_branch
from pretrain.runs.status import read_status, state_phrase
from pretrain.study.annealing import branching_if_possible
from pretrain.study.grid import Point
from pretrain.study.index import update_index
from pretrain.study.rungs import Rung, trials_of
from pretrain.study.spec import Spec
from pretrain.study.stages import EvaluationFiles, Scoring, Training
from pretrain.study.tuning import Score, Search, validation_loss


class Sweep:
    def __init__(self, spec: Spec, rungs: Sequence[Rung], out: Path, files: EvaluationFiles) -> None:
        self._spec, self._rungs, self.out = spec, rungs, out.absolute()
        self.training, self._scoring = Training(), Scoring(spec.eval, spec.niah, files)

    def open_trials(self) -> list[RunConfig]:
        """A trial that diverged has its result."""
        return [config for config in trials_of(self._rungs) if not self._is_settled(config)]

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
            rung.name: self._runs_at(rung, points.get(rung.tuned_on or "", {}))
            if rung.tuned_on in (None, *points)
            else []
            for rung in self._rungs
        }

    def _runs_at(self, rung: Rung, point: Point) -> list[RunConfig]:
        if rung.trunks_at is None:
            return rung.runs_at(point)
        pairs = zip(rung.runs_at(point), rung.trunks_at(point), strict=True)
        return [run if self.training.differences(trunk) else branching_if_possible(run, trunk) for run, trunk in pairs]

    def runs(self) -> list[RunConfig]:
        return [config for configs in self.runs_by_rung().values() for config in configs]

    def diverged_runs(self) -> list[str]:
        diverged = [config.run_path for config in self.runs() if self.training.has_diverged(config)]
        return [f"{run.name} {state_phrase(read_status(run))}" for run in diverged]

    def changed_runs(self) -> list[str]:
        """Those that the user resumed with other settings."""
        changed = (config for config in self.runs() if read_status(config.run_path).get("changes"))
        return [config.run_path.name for config in changed if not config.train.branch_from]

    def later_commands(self, config: RunConfig) -> list[list[str]]:
        """A sweep that names plugins asks for them to be run, and so for copies that have the same code."""
        needs_trust = config.model.architecture.plugin_parts and _has_only_copies_of_its_plugins(config)
        trust = ["--trust-plugins"] if needs_trust else []
        return [[*words, *trust] for words in self._scoring.commands(config, self.training.is_done(config))]

    def make_room(self, config: RunConfig, commands: Sequence[Sequence[str]]) -> None:
        """Call it before the run's `later_commands` are started."""
        self._scoring.make_room(config, commands, self.training.is_done(config))

    def outstanding(self) -> dict[str, str]:
        """What is left to do for each run, and for each rung whose runs are not known yet."""
        left = {config.run_path.name: self._work_left(config, scored=False) for config in trials_of(self._rungs)}
        for name, configs in self.runs_by_rung().items():
            left |= {} if configs else {name: "waits for its grid's winner"}
            left |= {config.run_path.name: self._work_left(config, scored=True) for config in configs}
        return left

    def _work_left(self, config: RunConfig, scored: bool) -> str:
        if self.training.has_diverged(config):
            return state_phrase(read_status(config.run_path))
        later = [words[0] for words in self.later_commands(config)] if scored else []
        return ", ".join((["train"] if not self.training.is_done(config) else []) + later) or "done"

    def _is_settled(self, config: RunConfig) -> bool:
        return self.training.is_done(config) or self.training.has_diverged(config)

    def check(self) -> None:
        """Everything that can be known to fail before any work starts."""
        for rung in self._rungs:
            for config in rung.example_runs()[:1]:
                if not self._is_settled(config):
                    try_plugins(config)
                    named = config_arguments(rung.variant.config, [f"data.path={config.data.path}"])
                    run_data = PhasedData(config, shlex.join(named))
                    for seed in (run for run in rung.example_runs() if starts_as_branch(run, None)):
                        check_branch(seed, run_data)
        for config in (*self.open_trials(), *self.runs()):
            if not self._is_settled(config):
                self.training.resume_options(config)
        for path in self._scoring.files:
            if path and not path.exists():
                raise UserError(
                    f"{path} does not exist. Download the evaluation data with `pretrain fetch --config ma_tiny`."
                )

    def begin(self) -> None:
        self.check()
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


def _has_only_copies_of_its_plugins(config: RunConfig) -> bool:
    run = config.run_path
    copies = [*run.glob(f"checkpoints/step-*/{PLUGINS_FOLDER}/*.py"), *run.glob(f"export/{EXPORTED_PREFIX}*.py")]
    try:
        named = {syntax_digest([plugin.source]) for plugin in read_plugins(config.plugins)}
        return all(syntax_digest([copy.read_bytes()]) in named for copy in copies)
    except (SyntaxError, ValueError):
        return False
