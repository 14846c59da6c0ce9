import os
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from pretrain import api
from tests.support.commands import ROOT, imported_by, run, wait_for
from tests.support.models import load

SAMPLE = ROOT / "tests" / "formats" / "v4" / "run"


def test_it_needs_no_torch_until_it_exports():
    code = f"from pretrain import api\napi.load_config('ma_tiny')\napi.read_metrics({str(SAMPLE)!r})"
    assert "torch" not in imported_by(code)


def test_overrides_take_a_scripts_own_values():
    config = api.load_config(
        "ma_tiny", {"run_dir": Path("2026"), "seed": np.int64(5), "optimizer": {"lr": np.float32(0.5)}}
    )
    assert (config.run_dir, config.seed, config.optimizer.lr) == ("2026", 5, 0.5)


def test_metrics_as_a_table():
    table = api.read_metrics(SAMPLE)
    assert table.index.tolist() == [1, 2] and {"loss", "tokens", "seconds.backbone"} <= set(table.columns)


def test_an_export(tmp_path):
    assert load(api.export(SAMPLE, tmp_path / "out", table_bits=8)).config.table_bits == 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda job: api.load_config("ma_tiny", {"optimizer.lrr": 1}), "Did you mean optimizer.lr?"),
        (lambda job: api.train(api.load_config(job.config, {"data.path": "nowhere"})), "pretrain prepare"),
        (lambda job: api.train(api.load_config(job.config, {"parallel.tensor": 2}), ranks=3), "parallel.tensor"),
        (lambda job: api.read_metrics(job.path), "has no metrics.jsonl"),
        (lambda job: api.export(SAMPLE, job.path, dtype="fp16"), "dtype must be one of"),
        (lambda job: api.compare([], SAMPLE), "at least one run"),
    ],
)
def test_a_mistake_raises(job, call, message):
    with pytest.raises(api.UserError, match=re.escape(message)) as refusal:
        call(job)
    assert not str(refusal.value).startswith("Error")


@pytest.mark.slow
def test_an_interrupt_saves_and_is_raised(job):
    def interrupt():
        wait_for(lambda: job.step() > 3)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        api.train(api.load_config(job.config, {"train.steps": 100_000}))
    assert (job.status()["state"], max(job.checkpoints())) == ("interrupted", job.step())


@pytest.mark.slow
def test_the_manuals_example(tmp_path, prepared):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.S)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "sotu-4k").symlink_to(prepared)
    smaller = '"train.steps": 30, "train.global_batch_size": 2, "validation.tokens": 512, "wandb.mode": "disabled"'
    printed = run([sys.executable, "-c", example.replace('"train.steps": 100', smaller)], cwd=tmp_path).ok().out
    assert "val_loss" in printed and 0.3 < float(printed.split()[-1]) < 3
    assert load(tmp_path / "exports" / "python").config.training_state["step"] == 30
