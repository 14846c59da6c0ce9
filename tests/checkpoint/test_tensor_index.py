"""Opening a checkpoint of any version runs no code."""

import json
import os
import pickle
import shutil

import pytest

from pretrain.checkpoint import store
from pretrain.checkpoint.tensors import TensorReader
from pretrain.common.errors import UserError
from pretrain.common.provenance import checksum
from tests.support.commands import ROOT

SAMPLES = sorted((ROOT / "tests" / "formats").glob("*/run/checkpoints/step-*"))


class MakesAFolder:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (str(self._path),)


def plant_code(checkpoint, marker):
    (checkpoint / ".metadata").write_bytes(pickle.dumps(MakesAFolder(marker)))
    listed = json.loads((checkpoint / store.CHECKSUMS).read_text())
    (checkpoint / store.CHECKSUMS).write_text(json.dumps(listed | {".metadata": checksum(checkpoint / ".metadata")}))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.parts[-4])
def test_a_pickle_that_asks_for_more_than_data_is_damage(cli, tmp_path, sample):
    checkpoint, marker = shutil.copytree(sample, tmp_path / sample.name), tmp_path / "has-run"
    plant_code(checkpoint, marker)
    cli("export", checkpoint, "--out", tmp_path / "export").refused("asks to run posix.mkdir")
    verdict = cli("verify", checkpoint)
    assert (verdict.code, "asks to run" in verdict.out) == (1, True)
    with pytest.raises(UserError, match="asks to run"):
        TensorReader(checkpoint)
    assert not marker.exists()


def test_resuming_and_branching_run_none_either(job, tmp_path):
    job.run("train.stop_at_step=5").ok()
    plant_code(job.checkpoints()[5], tmp_path / "has-run")
    job.run().refused("no usable checkpoint")
    job.run(f"run_dir={tmp_path / 'branch'}", f"train.branch_from={job.path}").refused("asks to run")
    assert not (tmp_path / "has-run").exists()
