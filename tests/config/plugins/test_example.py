"""examples/plugin.py from outside the checkout: training, resuming, sweeps, and who may run its stored copies."""

import json
import shutil
import sys

import pytest
import torch

from pretrain.config.load import load_config
from tests.support.commands import PRETRAIN, Job, run, run_forked
from tests.support.exported import IDS, WITHOUT_US
from tests.support.models import generated, load
from tests.support.plugins import HAS_RUN, MODEL_PARTS, TRAINING_PARTS, edit, write_example

SETTINGS = ["model.vocab_size=400", "plugins=my-idea.py", *MODEL_PARTS, *TRAINING_PARTS]


def pretrain(folder, *words):
    return run_forked([*PRETRAIN, *words], cwd=folder)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, prepared):
    """A run at TP2 with its export. The plugin's own file is gone."""
    job = Job(tmp_path_factory.mktemp("lab"), prepared, *SETTINGS, "parallel.tensor=2", "checkpoint.every_steps=3")
    plugin = write_example(job.folder / "my-idea.py")
    job.run(ranks=2, cwd=job.folder).ok()
    plugin.unlink()
    pretrain(job.folder, "export", "run", "--out", "export", "--trust-plugins").ok()
    return job


@pytest.fixture
def copy(lab, tmp_path, prepared):
    job = Job(tmp_path, prepared, *SETTINGS, "parallel.tensor=2")
    shutil.copytree(lab.path, job.path)
    return job


def test_the_parts_take_effect(lab):
    assert [record["lr"] for record in lab.metrics()] == pytest.approx(
        [0.005, *(0.01 * (2 / step) ** 0.5 for step in range(2, 7))]
    )
    state = lab.state()
    assert state["weights/model.layers.1.attn.m_mix.weight"].abs().min() > 0
    assert state["exp_avg/model.layers.1.attn.q_proj.weight"].any()
    assert not state["exp_avg_sq/model.layers.1.attn.q_proj.weight"].any()


@pytest.mark.parametrize(
    "words",
    [
        ["train", "--config", "run/config.json"],
        ["plan", "--config", "run/config.json"],
        ["export", "run", "--out", "new"],
        ["export", "run/checkpoints/step-00000003", "--out", "new"],
        ["export", "export", "--out", "new"],
        ["generate", "export", "--prompt", "The"],
        ["eval", "run", "--out", "scores"],
    ],
)
def test_stored_code_runs_only_when_asked(lab, words):
    outcome = pretrain(lab.folder, *words).refused("my_idea.py", "--trust-plugins")
    assert HAS_RUN not in outcome.out


@pytest.mark.parametrize(
    "words", [["status", "run"], ["verify", "run", "export"], ["report", "run", "--out", "report"]]
)
def test_looking_at_a_run_needs_none_of_its_code(lab, words):
    assert HAS_RUN not in pretrain(lab.folder, *words).ok().out


@pytest.mark.parametrize("settings", [{"plugins": "other.py"}, {"extends": "../other.json"}])
def test_a_stored_config_cannot_name_code_outside_its_run(copy, cli, settings):
    write_example(copy.folder / "other.py")
    (copy.folder / "other.json").write_text(json.dumps({"plugins": [str(copy.folder / "other.py")]}))
    stored = json.loads((copy.path / "config.json").read_text())
    del stored["plugins"]
    (copy.path / "config.json").write_text(json.dumps(stored | settings))
    assert HAS_RUN not in cli("plan", "--config", copy.path / "config.json").refused("--trust-plugins").out


def test_a_run_goes_on_with_its_own_copy(lab, copy):
    pretrain(copy.folder, "train", "--config", "run/config.json", "--from-step", 3, "--trust-plugins").ok()
    copy.assert_same_as(lab)
    (aside,) = copy.path.glob("set-aside/*/config.json")
    pretrain(copy.folder, "plan", "--config", aside, "--trust-plugins").ok()


def test_a_resumed_run_refuses_parts_that_compute_something_else(lab, copy):
    plugin = write_example(copy.folder / "my-idea.py")
    edit(plugin, "    return update", "    return update  # a comment changes nothing")
    copy.run("--from-step=3", ranks=2, cwd=copy.folder).ok()
    copy.assert_same_as(lab)
    for old, new in {"2 * (": "3 * (", "1_000_003": "1_000_033", ".sign()": ".tanh()", "** 0.5": "** 0.4"}.items():
        edit(plugin, old, new)
    parts = ("value rule gated", "table index skipgram", "optimizer lion", "schedule inverse_sqrt")
    copy.run(ranks=2, cwd=copy.folder).refused(*(f"{part} code: it computes something else" for part in parts))
    assert "1_000_003" in (copy.path / "plugins" / "my_idea.py").read_text()


def test_a_failure_during_training_shows_the_plugins_line(tmp_path, prepared):
    plugin = write_example(tmp_path / "my-idea.py")
    edit(plugin, "    beta1, beta2 =", "    assert len(gradient) < 100\n    beta1, beta2 =")
    line = plugin.read_text().splitlines().index("    assert len(gradient) < 100") + 1
    outcome = Job(tmp_path, prepared, *SETTINGS).run(cwd=tmp_path)
    assert outcome.code and f'File "my-idea.py", line {line}, in lion' in outcome.err


def test_an_export_loads_only_with_trust_and_saves_its_plugin_again(lab, tmp_path):
    with pytest.raises(ValueError, match=r"plugin_my_idea\.py.*trust_remote_code=True"):
        load(lab.folder / "export")
    model = load(lab.folder / "export", trust_remote_code=True)
    model.save_pretrained(tmp_path)
    other = load(tmp_path, trust_remote_code=True, tables="mapped", recall=True)
    torch.testing.assert_close(generated(other), generated(model))


def test_two_models_keep_their_own_parts_of_one_name(lab, tmp_path):
    first = load(lab.folder / "export", trust_remote_code=True)
    before = first(IDS % 400).logits
    edit(plugin := write_example(tmp_path / "other.py"), "1_000_003", "7")
    edit(plugin, "2 * (", "3 * (")
    load_config("ma_tiny", [f"plugins={plugin}", *MODEL_PARTS])
    assert torch.equal(first(IDS % 400).logits, before)


def test_an_export_runs_without_this_package(lab, tmp_path):
    folder = shutil.copytree(lab.folder / "export", tmp_path / "export")
    outcome = run([sys.executable, "-c", WITHOUT_US, folder], cwd=tmp_path, env={"HF_HOME": str(tmp_path / "home")})
    texts = [json.loads(line) for line in outcome.ok().out.splitlines() if line != HAS_RUN]
    wanted = load(folder, trust_remote_code=True).generate(torch.tensor([texts[0][:-5]]), max_new_tokens=5)
    assert texts == 2 * wanted.tolist()


def test_a_model_whose_plugin_only_trained_it_needs_no_trust(tmp_path, prepared):
    write_example(tmp_path / "my-idea.py")
    Job(tmp_path, prepared, *SETTINGS[:2], *TRAINING_PARTS).run(cwd=tmp_path).ok()
    outcomes = [
        pretrain(tmp_path, "export", "run", "--out", "export"),
        pretrain(tmp_path, "generate", "export", "--prompt", "The"),
    ]
    assert not any(HAS_RUN in outcome.ok().out for outcome in outcomes)
    (copy,) = (tmp_path / "export").glob("plugin_*")
    assert copy.read_text() == (tmp_path / "my-idea.py").read_text()


def test_a_run_starts_from_an_export_with_its_own_plugin(lab, tmp_path, prepared):
    pretrain(lab.folder, "export", "run", "--out", tmp_path / "first", "--unfolded", "--trust-plugins").ok()
    write_example(tmp_path / "my-idea.py")
    job = Job(tmp_path, prepared, *SETTINGS, "train.init_from=first", "train.steps=1", "optimizer.lr=1e-12")
    job.run(cwd=tmp_path).ok()
    assert job.metrics()[-1]["val_loss"] == pytest.approx(lab.metrics()[-1]["val_loss"], rel=1e-5)


@pytest.mark.thorough
def test_a_sweep_trains_resumes_and_exports_with_a_plugin(lab, tmp_path):
    write_example(tmp_path / "my-idea.py")
    variants = [{"name": "idea", "config": str(lab.config), "set": {"parallel.tensor": 1, "train.compile": True}}]
    (tmp_path / "sweep.json").write_text(json.dumps({"variants": variants}))
    for steps in (3, 6):
        pretrain(tmp_path, "sweep", "sweep.json", "--out", "out", "--set", f"train.steps={steps}").ok()
    (starts,) = (path.read_text().splitlines() for path in tmp_path.glob("out/*/starts.jsonl"))
    assert [json.loads(start)["step"] for start in starts] == [0, 3]
    ours, theirs = (
        load(path, trust_remote_code=True) for path in (tmp_path / "out/idea-seed3/export", lab.folder / "export")
    )
    torch.testing.assert_close(ours(IDS % 400).logits, theirs(IDS % 400).logits, atol=1e-3, rtol=0)
