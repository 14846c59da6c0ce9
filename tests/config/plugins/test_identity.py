"""A plugin's part is identified by the code that it can reach, and a stored one is run only with consent."""

import json
import shutil

import pytest

from pretrain.config.load import read_config
from pretrain.config.plugin_digest import plugin_origin
from pretrain.config.plugin_files import Plugin
from pretrain.study.sweep import _has_only_copies_of_its_plugins
from tests.support.commands import Job
from tests.support.plugins import HAS_RUN, TRAINING_PARTS, edit, write_example
from tests.support.small import small_config

SOURCE = """
import math
LAST = 40
def floor():
    return 0.1
def drop(step, warmup, total):
    return 1.0 if step < LAST else math.sqrt(floor())
def register(parts):
    parts.schedule("drop", drop)
"""


def origin_of(*sources):
    plugins = [Plugin(f"p{number}", None, source.encode()) for number, source in enumerate(sources)]
    return plugin_origin(small_config("plugins=p.py", "optimizer.schedule=drop"), plugins)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LAST = 40", "LAST = (\n    40  # a comment\n)"),
        ("def floor():", 'def floor():\n    """A docstring."""'),
        ("\n", "\r\n"),
        ('"drop"', "'drop'"),
        ("import math", "\ufeffimport math"),
        (
            "def register(parts):",
            "import os\nK = 2\ndef b(*_):\n    return K\ndef register(parts):\n    parts.schedule('b', b)",
        ),
    ],
)
def test_what_cannot_change_the_part(old, new):
    assert origin_of(SOURCE.lstrip().replace(old, new)) == origin_of(SOURCE)


def test_another_file_of_other_parts_changes_nothing():
    assert origin_of(SOURCE.replace('"drop"', '"other"'), SOURCE) == origin_of(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("40", "5"),
        ("0.1", "0.2"),
        ("import math", "import cmath as math"),
        ("def floor", "math.sqrt = abs\ndef floor"),
        ("def register", "LAST += 1\ndef register"),
    ],
)
def test_what_can(old, new):
    assert origin_of(SOURCE.replace(old, new)) != origin_of(SOURCE)


@pytest.mark.parametrize(
    "source",
    [
        "R = {}\nclass Base:\n    def __init_subclass__(cls):\n        R['a'] = cls\n"
        "class A(Base):\n    last = 40\ndrop = R['a']",
        "def lr_1():\n    return 40\ndrop = globals()[f'lr_{1}']",
        "class A:\n    last = 40\ndrop = object.__subclasses__()[-1]",
    ],
)
def test_a_definition_that_is_reached_without_its_name(source):
    source += "\ndef register(parts):\n    parts.schedule('drop', drop)"
    assert origin_of(source.replace("40", "5")) != origin_of(source)


def test_the_digest_is_the_same_in_every_python():
    assert origin_of(SOURCE + "print(f'{LAST:>3} {floor()!r}')")["schedule drop source"][:16] == "db106706daba9cd1"


def test_an_edit_between_the_probes_needs_consent_and_both_versions_stay(tmp_path, corpus):
    (plugin := tmp_path / "drop.py").write_text(SOURCE)
    job = Job(
        tmp_path, corpus, f"plugins={plugin}", "optimizer.schedule=drop", "train.steps=9", "checkpoint.every_steps=1"
    )
    job.run("train.stop_at_step=3").ok()
    edit(plugin, "40", "5")
    job.run().refused("schedule drop source", "--allow-changes")
    job.run("--allow-changes", "train.stop_at_step=6").ok()
    job.run().ok()
    (change,) = job.status()["changes"]
    assert change.startswith("after step 3, schedule drop source")
    assert {path.read_text() for path in job.path.glob("plugins/**/drop.py")} == {SOURCE, plugin.read_text()}


@pytest.fixture(scope="module")
def run_with_plugin(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("sender")
    job = Job(folder, corpus, f"plugins={write_example(folder / 'idea.py')}", "train.steps=2", *TRAINING_PARTS)
    job.run().ok()
    return job


@pytest.mark.parametrize("sent", [["metrics.jsonl"], []], ids=["with its metrics", "without"])
@pytest.mark.parametrize("command", [["plan"], ["submit", "--nodes", 1, "--dry-run"]], ids=["plan", "submit"])
@pytest.mark.parametrize("entry", ["plugins/idea.py", "elsewhere/idea.py"])
def test_part_of_a_run_needs_consent_as_a_whole_one_does(cli, tmp_path, run_with_plugin, sent, command, entry):
    for name in ("plugins", "elsewhere"):
        shutil.copytree(run_with_plugin.path / "plugins", tmp_path / name)
    for name in sent:
        shutil.copy(run_with_plugin.path / name, tmp_path)
    settings = json.loads((run_with_plugin.path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"plugins": [str(tmp_path / entry)]}))
    assert HAS_RUN not in cli(*command, "--config", tmp_path / "config.json").refused("--trust-plugins").out


@pytest.mark.parametrize("other", ["unrelated.py", "idea.py"])
def test_a_users_own_full_config_keeps_its_plugin(tmp_path, other):
    plugin = write_example(tmp_path / "mine" / "idea.py")
    edit(write_example(tmp_path / "plugins" / other), "1_000_003", "7")
    (tmp_path / "config.json").write_text(small_config(f"plugins={plugin}").model_dump_json())
    assert read_config(tmp_path / "config.json").plugins == [str(plugin)]


def test_a_sweep_trusts_only_copies_of_the_plugins_that_it_names(tmp_path, run_with_plugin):
    run = shutil.copytree(run_with_plugin.path, tmp_path / "run")
    config = read_config(run_with_plugin.config, [f"run_dir={run}"])
    assert _has_only_copies_of_its_plugins(config)
    edit(next(run.glob("checkpoints/*/plugins/idea.py")), HAS_RUN, "something else")
    assert not _has_only_copies_of_its_plugins(config)
