"""A rule that is added to `MIXES` in a copy of the package, and not by a plugin."""

import json
import shutil
import sys

import pytest

from tests.support.commands import ROOT, Job, run
from tests.support.tasks import write_tasks

RULE = 'MIXES["gated"] = Mix(lambda k, m, w: k + 2 * (k * w).sigmoid() * m, start=0.0, per_channel=True)'


@pytest.mark.slow
def test_a_new_value_rule_goes_through_tp2_export_and_evaluation(tmp_path, prepared):
    for folder in ("pretrain", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "pretrain" / "model" / "mixes.py").open("a") as file:
        file.write(RULE)
    alone, split = (
        Job(tmp_path / f"tp{n}", prepared, "model.vocab_size=400", "model.memory_mix=gated", f"parallel.tensor={n}")
        for n in (1, 2)
    )
    alone.run(forked=False, cwd=tmp_path).ok()
    split.run(ranks=2, forked=False, cwd=tmp_path).ok()
    learned, wanted = (job.state()["weights/model.layers.1.attn.m_mix.weight"] for job in (split, alone))
    assert 0 < (learned - wanted).norm() / wanted.norm() < 1e-4

    pretrain = [sys.executable, "-m", "pretrain"]
    run(
        [
            *pretrain,
            "eval",
            split.path,
            "--out",
            "out",
            "--tasks",
            "wikitext",
            "--data",
            write_tasks(tmp_path / "tasks"),
        ],
        cwd=tmp_path,
    ).ok()
    assert json.loads((tmp_path / "out" / "eval.json").read_text())["results"]["wikitext"]["bits_per_byte,none"] < 8
    texts = [
        run([*pretrain, "generate", "out/last-scored-export", "--prompt", "The", "--cache", kind], cwd=tmp_path)
        .ok()
        .out
        for kind in ("kv", "recall")
    ]
    assert texts[0] == texts[1]
