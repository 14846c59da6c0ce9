"""Whatever has been done to a sweep's directory, a sweep loses nothing, and ends with what a fresh one would give.

It may refuse instead, but only where the run was made from other settings or data.
"""

import functools
import json
import os
import random
import shutil
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

from pretrain.checkpoint import store
from pretrain.study import locally
from tests.support.commands import PRETRAIN, Job, fingerprint_of, run_forked
from tests.support.tasks import write_tasks

CHOICES = {"optimizer.lr": (0.01, 0.02), "train.steps": (4, 6), "validation.tokens": (160, 64), "data.path": ("a", "b")}
# These leave a run that was made from something else. After any other, a sweep has to do its work.
MAY_BE_REFUSED = {"swap the data", "train", "train otherwise"}
NEED_A_CHECKPOINT = {"damage the last checkpoint", "delete the last checkpoint"}
HISTORIES = int(os.environ.get("PRETRAIN_HISTORIES", 4))


@pytest.fixture
def sweep(cli, monkeypatch, tmp_path, prepared):
    def forked(words, **_):
        outcome = run_forked(words)
        print(outcome.err, file=sys.stderr)
        return types.SimpleNamespace(returncode=outcome.code)

    monkeypatch.setattr(locally, "subprocess", types.SimpleNamespace(run=forked))
    monkeypatch.chdir(tmp_path)
    Job(tmp_path, prepared, "model.vocab_size=400", "checkpoint.every_steps=2", "checkpoint.keep=9")

    def sweep(out, settings, *options, **keys):
        spec = {"variants": [{"name": "a", "config": "small.json"}], "set": settings} | keys
        (tmp_path / "sweep.json").write_text(json.dumps(spec))
        return cli("sweep", "sweep.json", "--out", out, *options)

    return sweep


def train(run, settings, *options):
    overrides = [f"--set={key}={value}" for key, value in settings.items()]
    return run_forked([*PRETRAIN, "train", "--config", run / "config.json", *overrides, *options])


def result_of(out):
    last = json.loads((out / "a-seed3" / "metrics.jsonl").read_text().splitlines()[-1])
    return load_file(out / "a-seed3" / "export" / "model.safetensors") | {"loss": torch.tensor(last["val_loss"])}


@pytest.mark.slow
def test_a_retrained_run_is_exported_and_scored_again(sweep, cli, tmp_path):
    run, scored = tmp_path / "out" / "a-seed3", {"eval": {"tasks": ["wikitext"]}}
    data = ["--data", write_tasks(tmp_path / "tasks")]
    sweep("out", {}, *data, **scored).ok()
    before = fingerprint_of(run)
    shutil.rmtree(store.step_folder(run, 6))
    train(run, {"optimizer.lr": 0.05}, "--allow-changes").ok()
    assert cli("verify", "out").out.count("again.") == 2
    assert "scored other weights" in cli("report", "out", "--out", "report").ok().err
    sweep("out", {}, *data, **scored).refused("optimizer.lr: 0.05 before, 0.01 now", "Undo the change")

    assert "differs from a fresh run" in sweep("out", {"optimizer.lr": 0.05}, *data, **scored).ok().err
    after = fingerprint_of(run)
    assert all(after[name] != before[name] for name in ("export/model.safetensors", "eval/eval.json"))
    cli("verify", "out").ok()
    assert "was changed during training" in cli("report", "out", "--out", "report").ok().err

    (task,) = (tmp_path / "tasks" / "wikitext").glob("*.jsonl")
    task.write_text(task.read_text().replace(" the ", " eht "))
    assert sweep("out", {"optimizer.lr": 0.05}, *data, "--dry-run", **scored).out == "a-seed3: eval\n"


def test_a_sweep_keeps_an_edited_export_and_the_only_copy_of_any_weights(sweep, tmp_path):
    export = tmp_path / "out" / "a-seed3" / "export"
    sweep("out", {}).ok()
    (export / "notes.txt").write_text("mine")
    settings = json.loads((export / "tokenizer_config.json").read_text())
    (export / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "mine"}))
    edited = fingerprint_of(export)
    sweep("out", {}).ok()
    assert fingerprint_of(export) == edited
    for steps in (8, 10):
        earlier = fingerprint_of(export)
        shutil.rmtree(export.parent / "checkpoints")
        sweep("out", {"train.steps": steps}).ok()
        assert fingerprint_of(export) != earlier
        assert earlier in map(fingerprint_of, export.parent.glob("set-aside/*/export"))


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_any_history_gives_a_fresh_result_or_a_refusal(sweep, cli, tmp_path, prepared, seed):
    rng, out, originals, precious = random.Random(seed), tmp_path / "out", {}, set()
    shutil.copytree(prepared, "a")
    cli(
        "prepare",
        prepared.parent / "text.txt",
        "--out",
        "b",
        "--tokenizer",
        "a",
        "--split-text",
        "paragraph",
        "--validation-fraction",
        0.2,
    ).ok()
    settings = {key: values[0] for key, values in CHOICES.items()}

    @functools.cache
    def fresh(*values):
        folder = tmp_path / f"fresh-{'-'.join(map(str, values))}"
        sweep(folder, dict(zip(CHOICES, values, strict=True))).ok()
        return result_of(folder)

    def damage(path):
        precious.discard(path.read_bytes())
        path.write_bytes(path.read_bytes()[:-50])

    def change():
        key = rng.choice(list(CHOICES))
        settings[key] = next(value for value in CHOICES[key] if value != settings[key])

    def swap_data():
        for old, new in ("ac", "ba", "cb"):
            (tmp_path / old).rename(tmp_path / new)
        fresh.cache_clear()
        for folder in tmp_path.glob("fresh-*"):
            shutil.rmtree(folder)

    def copy():
        nonlocal out
        originals[out] = fingerprint_of(out)
        out = shutil.copytree(out, tmp_path / f"copy-{len(originals)}")

    def newest(run):
        return next(iter(store.checkpoints_in(run).values()))

    def leave_a_file(run, name=None):
        folders = [run, run / "export", run / "checkpoints", *store.checkpoints_in(run).values()]
        path = run / name if name else rng.choice(folders) / "notes.txt"
        if path.parent.is_dir() and not path.exists():
            path.write_text(f"the user's file number {len(history)}, {len(precious)}")
            precious.add(path.read_bytes())

    def delete_checkpoints(run):
        for checkpoint in store.checkpoints_in(run).values():
            delete(checkpoint)
        precious.update(path.read_bytes() for path in run.glob("export/model.safetensors"))

    def export_an_earlier_step(run):
        replaced = [path.read_bytes() for path in run.glob("export/model.safetensors")]
        if cli("export", store.step_folder(run, 2), "--out", run / "export", "--overwrite").code == 0:
            precious.difference_update(replaced)

    def delete(folder):
        precious.difference_update(fingerprint_of(folder).values())
        shutil.rmtree(folder)

    def blow_up(run):
        """The loss stays finite. Only the last two checkpoints are kept, but the last sound one must stay."""
        before = {"train.stop_at_step": 3, "checkpoint.every_steps": 1, "checkpoint.keep": 2, "train.steps": 12}
        train(run, settings | before, "--from-step=0").ok()
        sound = (store.step_folder(run, 3) / "__0_0.distcp").read_bytes()
        outcome = train(run, {"optimizer.lr": 3, "train.stop_at_step": "null"}, "--allow-changes")
        assert "--from-step 3" in outcome.err, history
        assert (store.step_folder(run, 3) / "__0_0.distcp").read_bytes() == sound

    actions = {
        "change": lambda run: change(),
        "swap the data": lambda run: swap_data(),
        "copy": lambda run: copy(),
        "train": lambda run: train(run, settings | {"train.stop_at_step": "null"}),
        "go back and stop": lambda run: train(run, settings | {"train.stop_at_step": 3}, "--from-step=2"),
        "train otherwise": lambda run: train(run, {"optimizer.lr": 0.03}, "--from-step=0"),
        "export an earlier step": export_an_earlier_step,
        "damage the export": lambda run: damage(run / "export" / "model.safetensors"),
        "damage the last checkpoint": lambda run: damage(newest(run) / "__0_0.distcp"),
        "delete the last checkpoint": lambda run: delete(newest(run)),
        "cut the metrics": lambda run: damage(run / "metrics.jsonl"),
        "delete the status": lambda run: (run / "status.json").unlink(missing_ok=True),
    }
    actions |= {
        "leave a file": leave_a_file,
        "add a chat template": lambda run: leave_a_file(run, "export/chat_template.jinja"),
        "delete every checkpoint": delete_checkpoints,
        "blow up": blow_up,
    }
    sweep(out, settings).ok()
    history = []
    for _ in range(4):
        settled, names = dict(settings), rng.sample(sorted(actions), 2)
        for name in names:
            if store.checkpoints_in(out / "a-seed3") or name not in NEED_A_CHECKPOINT:
                history.append(name)
                actions[name](out / "a-seed3")
        if (outcome := sweep(out, settings)).code or "differs from a fresh run" in outcome.err:
            assert "Traceback" not in outcome.err, history
            assert "Error:" in outcome.err or "train" in history, (history, outcome.err)
            has_other_inputs = any(settings[key] != settled[key] for key in ("optimizer.lr", "data.path"))
            has_nothing_left = not store.checkpoints_in(out / "a-seed3")
            assert has_other_inputs or has_nothing_left or MAY_BE_REFUSED & set(names), (history, outcome.err)
            history.append("moved away")
            (out / "a-seed3").rename(tmp_path / f"away-{len(history)}")
            sweep(out, settings).ok()
        kept = {content for folder in (out, *tmp_path.glob("away-*")) for content in fingerprint_of(folder).values()}
        assert precious <= kept, history
        torch.testing.assert_close(result_of(out), fresh(*settings.values()), rtol=0, atol=0, msg=str(history))
    assert {folder: fingerprint_of(folder) for folder in originals} == originals
