"""Trains, exports and evaluates each run of a sweep, here or as Slurm jobs, skipping what is done."""

import logging
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from pretrain.cluster import jobs
from pretrain.cluster.site import Site
from pretrain.config.load import config_arguments
from pretrain.config.schema import RunConfig
from pretrain.data.run_data import RunData
from pretrain.errors import UserError
from pretrain.files import check_format_version, read_json, write_json
from pretrain.runtime.launcher import package_environment
from pretrain.study.spec import Run, Spec
from pretrain.study.stages import EvaluationFiles, after_training, is_trained

log = logging.getLogger(__name__)

INDEX = "sweep-index.json"
INDEX_FORMAT_VERSION = 1


class Sweep:
    def __init__(self, spec: Spec, runs: Sequence[Run], out: Path, files: EvaluationFiles) -> None:
        self._spec, self._runs, self._out, self._files = spec, runs, out.absolute(), files
        self._interrupted = threading.Event()

    def outstanding(self) -> dict[str, list[str]]:
        """Each run's stages that are not done."""
        return {
            config.run_path.name: ["train"] * (not is_trained(config)) + [words[0] for words in self._later(config)]
            for _, config in self._runs
        }

    def run_here(self, ranks: int | None, parallel: int, stop_at_failure: bool = False) -> list[str]:
        """Returns the runs that failed."""
        self._begin()

        def attempt(run: Run) -> bool:
            passed = self._run_one(run.config, ranks, parallel)
            if stop_at_failure and not passed:
                self._interrupted.set()
            return passed

        with ThreadPoolExecutor(parallel) as pool:
            try:
                passed = list(pool.map(attempt, self._runs))
            finally:
                self._interrupted.set()
        return [run.config.run_path.name for run, ok in zip(self._runs, passed, strict=True) if not ok]

    def slurm_jobs(self, site: Site, nodes: int) -> list[list[jobs.Job]]:
        """A chain for each run that has work left and no job in the queue."""
        chains = []
        for _, config in self._runs:
            chain = [] if is_trained(config) else [jobs.training(config, site, nodes)]
            if later := [shlex.join(["pretrain", *words]) for words in self._later(config)]:
                options = {"job-name": "evaluate", "gpus-per-node": 1 if site.gpus_per_node else None}
                chain.append(jobs.commands(config.run_path, site, later, options))
            chains += [chain] if chain and not jobs.queued(config.run_path) else []
        return chains

    def submit(self, site: Site, nodes: int) -> list[str]:
        chains = self.slurm_jobs(site, nodes)
        self._begin()
        numbers = [number for chain in chains for number in jobs.submit_chain(chain)]
        if numbers:
            line = shlex.join(["pretrain", "report", str(self._out), "--out", str(self._out / "report")])
            report = jobs.commands(self._out, site, [line], {"job-name": "report"})
            numbers.append(jobs.submit(report, ":".join(["afterany", *numbers])))
        return numbers

    def _later(self, config: RunConfig) -> list[list[str]]:
        return after_training(config, self._spec, self._files)

    def _begin(self) -> None:
        for variant, config in self._runs:
            if not is_trained(config):
                RunData(config, shlex.join(config_arguments(variant.config, [f"data.path={config.data.path}"])))
        for path in self._files:
            if path and not path.exists():
                raise UserError(
                    f"{path} does not exist. Download the evaluation data with `pretrain fetch --config ma_tiny`."
                )
        self._out.mkdir(parents=True, exist_ok=True)
        variants = read_index(self._out) if (self._out / INDEX).exists() else {}
        for variant in self._spec.variants:
            folders = [run.config.run_path.name for run in self._runs if run.variant == variant]
            variants[variant.name] = {"baseline": variant.baseline or self._spec.baseline, "runs": folders}
        write_json(self._out / INDEX, {"format_version": INDEX_FORMAT_VERSION, "variants": variants})

    def _run_one(self, config: RunConfig, ranks: int | None, parallel: int) -> bool:
        run = config.run_path
        if not is_trained(config) and not self._interrupted.is_set():
            run.mkdir(exist_ok=True)
            write_json(run / "requested.json", config.model_dump())
            words = ["train", "--config", str(run / "requested.json"), *([f"--ranks={ranks}"] if ranks else [])]
            if not (self._call(words, run, parallel) and is_trained(config)):
                return False
        return all(self._call(words, run, parallel) for words in self._later(config))

    def _call(self, words: list[str], run: Path, parallel: int) -> bool:
        if self._interrupted.is_set():
            return False
        log.info("%s: %s", run.name, words[0])
        threads = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // parallel, 1))} if parallel > 1 else {}
        with (run / "log.txt").open("a") if parallel > 1 else nullcontext(sys.stderr) as output:
            command = [sys.executable, "-P", "-m", "pretrain", *words]
            environment = threads | dict(os.environ) | package_environment()
            code = subprocess.run(command, stdout=output, stderr=output, env=environment).returncode
        if code:
            log.warning("%s: %s failed%s.", run.name, words[0], f"; see {run / 'log.txt'}" if parallel > 1 else "")
        return code == 0


def read_index(folder: Path) -> dict[str, dict[str, Any]]:
    index = read_json(folder / INDEX)
    check_format_version(index, INDEX_FORMAT_VERSION, folder / INDEX)
    return dict(index["variants"])
