"""No damaged input ends in a traceback or a hang. PRETRAIN_FUZZ_ROUNDS=20 tries twenty times as many."""

import json
import os
import shutil
import sys

import pytest

from pretrain.config.load import load_config
from tests.support.commands import ROOT, run_forked
from tests.support.runs import add_results
from tests.support.texts import paragraphs

COUNTS = {"configs": 150, "sweeps": 40, "data": 100, "curves": 50, "runs": 80}
SAMPLE = ROOT / "tests" / "formats" / "v4"


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(SAMPLE / "data", tmp_path / "data")
    for name, speed in (("a", 1), ("b", 1.1)):
        run = add_results(shutil.copytree(SAMPLE / "run", tmp_path / "sweep" / name))
        lines = [
            {"step": n, "tokens": 64 * n, "loss": 5, "val_loss": 5 / (n * speed) ** 0.1, "train_seconds": n}
            for n in (1, 2, 3)
        ]
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    trials = [{"point": {"optimizer.lr": rate}, "run": name} for rate, name in ((1, "a"), (2, "b"))]
    variant = {
        "name": "a",
        "config": "config.json",
        "set": {"seed": 1},
        "grid": {"optimizer.eps": [1e-9]},
        "seeds": [1],
    }
    config = load_config(SAMPLE / "run" / "config.json", ["run_dir=new", "data.seq_len=4"]).model_dump()
    config["data"] |= {"path": None, "blend": [{"path": "data", "weight": 1}]}
    files = {
        "config.json": config,
        "site.json": {
            "gpus_per_node": 2,
            "gpu": "H800",
            "time": "1-0",
            "sbatch": {"qos": "a"},
            "run_root": ".",
            "setup": ["a"],
            "save_seconds": 5,
        },
        "sweep.json": {
            "variants": [variant],
            "baseline": "a",
            "grid": {"optimizer.lr": [0.1, 0.2]},
            "ladder": [{"name": "s", "tokens": [640, 1280], "set": {"model": {"hidden_size": 8}}}],
            "eval": {"tasks": ["piqa"], "limit": 1},
            "niah": {"lengths": [64], "samples": 1},
        },
        "sweep/sweep-index.json": {
            "format_version": 2,
            "variants": {
                name: {
                    "variant": name,
                    "size": None,
                    "baseline": "a",
                    "runs": [name],
                    "tuned_on": "a",
                    "trials": trials,
                }
                for name in "ab"
            },
        },
        "text.json": [{"id": 1, "text": text} for text in paragraphs(3)],
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "text.csv").write_text('id,text\n1,"One, two"\n2,Three\n')
    (tmp_path / "curve.csv").write_text("tokens,val_loss,seconds\n50,5.2,1\n100,4.8,2\n200,4.1,3\n")
    return tmp_path


@pytest.mark.parametrize("target", COUNTS)
def test_damaged_input(folder, target):
    count = COUNTS[target] * int(os.environ.get("PRETRAIN_FUZZ_ROUNDS", 1))
    outcome = run_forked(
        [sys.executable, "-m", "tests.support.fuzzing", folder, target, 0, count], cwd=ROOT, timeout=3000
    )
    assert outcome.code == 0, outcome.out or outcome.err
