"""Runs a test file's training cases on demand, with one launch for each number of ranks."""

import pytest

from tests.support.adamw import plain_run
from tests.support.cases import run_cases

TP2, WHOLE, ON_DEVICE = "parallel.tensor=2", "parallel.table_exchange=whole", "parallel.offload_tables=false"
NO_CLIP, SEQUENCE, TOUCHED = "optimizer.clip=0", "parallel.sequence=true", "parallel.table_update=touched"
FULL, HYBRID, CP2 = "parallel.sharding=full", "parallel.sharding=hybrid", "parallel.context=2"
SELECTIVE = "train.activation_checkpointing=selective"
LAYOUTS = {"one_rank": (1, []), "dp2": (2, []), "tp2": (2, [TP2]), "tp2_dp2": (4, [TP2])}


class Launches:
    def __init__(self, cases, corpus, tmp_path_factory):
        """`cases` maps a name to its number of ranks and a case for `run_cases`. "launch" sets some cases apart."""
        self._cases, self._corpus, self._folders, self._done = cases, corpus, tmp_path_factory, {}

    def __call__(self, name):
        launch = self._launch_of(name)
        if launch not in self._done:
            own = {
                other: case | {"set": [f"data.path={self._corpus}", *case["set"]]}
                for other, (_, case) in self._cases.items()
                if self._launch_of(other) == launch
            }
            try:
                self._done[launch] = run_cases(launch[0], own, self._folders.mktemp(f"ranks{launch[0]}-"))
            except AssertionError as error:
                self._done[launch] = error  # kept, so that the launch's other tests fail without repeating it
        if isinstance(self._done[launch], AssertionError):
            pytest.fail(f"the launch failed: {self._done[launch]}", pytrace=False)
        return self._done[launch][name]

    def _launch_of(self, name):
        ranks, case = self._cases[name]
        return ranks, case.get("launch")


def expected(corpus, settings):
    """Plain AdamW's result, which none of the ignored settings may change."""
    ignored = ("parallel.", "train.compile", "train.precision", "train.micro_batch_size", "train.activation_")
    return plain_run(f"data.path={corpus}", *(setting for setting in settings if not setting.startswith(ignored)))
