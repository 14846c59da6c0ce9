"""Does a sweep's work on this machine."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from pretrain.common.files import write_json
from pretrain.config.load import as_overrides, config_arguments
from pretrain.config.schema import RunConfig
from pretrain.runtime.launcher import die_with_parent, package_environment
from pretrain.study.annealing import awaited_run
from pretrain.study.sweep import Sweep

log = logging.getLogger(__name__)


class LocalRunner:
    def __init__(self, sweep: Sweep, ranks: int | None, parallel: int, stop_at_failure: bool = False) -> None:
        self._sweep, self._ranks, self._parallel, self._stop_at_failure = sweep, ranks, parallel, stop_at_failure
        self._training = sweep.training
        self._interrupted, self._index_lock = threading.Event(), threading.Lock()

    def run(self) -> list[str]:
        """Returns the runs that failed. One that diverged has its result, and is not among them."""
        self._sweep.begin()
        with ThreadPoolExecutor(self._parallel) as pool:
            try:
                failed = self._each(pool, self._try_point, self._sweep.open_trials())
                ready = [config for config in self._sweep.runs() if not awaited_run(config)]
                failed += self._each(pool, self._complete, ready)
                done = {config.run_dir for config in ready}
                later = [config for config in self._sweep.runs() if config.run_dir not in done]
                return failed + self._each(pool, self._complete, later)
            finally:
                self._interrupted.set()

    def _each(
        self, pool: ThreadPoolExecutor, work: Callable[[RunConfig], bool], configs: Sequence[RunConfig]
    ) -> list[str]:
        def attempt(config: RunConfig) -> bool:
            passed = work(config)
            if self._stop_at_failure and not passed:
                self._interrupted.set()
            return passed

        return [config.run_path.name for config, ok in zip(configs, pool.map(attempt, configs), strict=True) if not ok]

    def _try_point(self, config: RunConfig) -> bool:
        self._train(config)
        trained, diverged = self._training.is_done(config), self._training.has_diverged(config)
        if diverged:
            log.info("%s diverged, which counts as the worst loss.", config.run_path.name)
        with self._index_lock:  # so that a report shows each winner as soon as it is known
            self._sweep.write_index()
        return trained or diverged

    def _complete(self, config: RunConfig) -> bool:
        if not self._training.can_be_exported(config):
            self._train(config)
        if not self._training.is_done(config):
            return self._training.has_diverged(config)
        commands = self._sweep.later_commands(config)
        self._sweep.make_room(config, commands)
        return all(self._call(words, config.run_path) for words in commands)

    def _train(self, config: RunConfig) -> None:
        run = config.run_path
        if not (self._training.has_diverged(config) or self._interrupted.is_set()):
            run.mkdir(exist_ok=True)
            write_json(run / "requested.json", config.model_dump())
            ranks = [f"--ranks={self._ranks}"] if self._ranks else []
            options = self._training.resume_options(config).arguments()
            # The sweep's plugins, and not the copies that a run's own config stands for.
            overrides = as_overrides({"run_dir": str(run)} | ({"plugins": config.plugins} if config.plugins else {}))
            self._call(["train", *config_arguments(str(run / "requested.json"), overrides), *ranks, *options], run)

    def _call(self, words: list[str], run: Path) -> bool:
        if self._interrupted.is_set():
            return False
        log.info("%s: %s", run.name, words[0])
        shares = self._parallel > 1
        threads = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // self._parallel, 1))} if shares else {}
        with (run / "log.txt").open("a") if shares else nullcontext(sys.stderr) as output:
            code = subprocess.run(
                [sys.executable, "-P", "-m", "pretrain", *words],
                stdout=output,
                stderr=output,
                env=threads | dict(os.environ) | package_environment(),
                # If the sweep is killed, the run saves and stops, and so frees its lock for the next start.
                preexec_fn=die_with_parent(signal.SIGTERM),
            ).returncode
        if code:
            log.warning("%s: %s failed%s.", run.name, words[0], f"; see {run / 'log.txt'}" if shares else "")
        return code == 0
