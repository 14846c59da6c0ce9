"""Profiler traces of the steps that the config lists, or that `pretrain profile` asks for."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from pretrain.common.files import new_draft
from pretrain.config.schema import RunConfig

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, config: RunConfig, rank: int) -> None:
        self._folder, self._rank = config.run_path / "profiles", rank
        self._steps = set(config.monitor.profile_steps if rank == 0 else ())

    def add(self, steps: Sequence[int], ranks: Sequence[int]) -> list[str]:
        """Returns the names of the files to come."""
        self._steps.update(steps if self._rank in ranks else ())
        return [self._file(step, rank).name for step in steps for rank in ranks]

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        file = self._file(step, self._rank)
        try:
            self._folder.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(draft := new_draft(file)))
            draft.replace(file)
        except (OSError, RuntimeError) as error:
            log.warning("Could not write %s: %s", file, error)

    def _file(self, step: int, rank: int) -> Path:
        return self._folder / (f"step-{step:08d}-rank-{rank}.json" if rank else f"step-{step:08d}.json")
