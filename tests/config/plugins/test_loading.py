"""What a user is told about a plugin that is missing or faulty."""

import re

import pytest
import torch

from pretrain.checkpoint.plugin_code import plugin_code
from pretrain.checkpoint.store import CheckpointMetadata, TrainState
from pretrain.common.errors import UserError
from pretrain.config.load import config_arguments, load_config, with_overrides
from pretrain.model.spec.plugins import LOADED
from pretrain.runs.resume import check_continuation
from pretrain.train.start.origin import code_origin
from tests.support.plugins import MODEL_PARTS, TRAINING_PARTS, edit, write_example

ALL_PARTS = [*MODEL_PARTS, *TRAINING_PARTS]


def tried(plugin, *overrides):
    return plugin_code(load_config("ma_tiny", [f"plugins={plugin}", *overrides]))


def line_of(path, text):
    return next(number for number, line in enumerate(path.read_text().splitlines(), 1) if text in line)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("def lion(gradient, state):", "def lion(gradient state):", "def lion", "SyntaxError"),
        ("def register", "import not_installed\ndef register", "not_installed", "No module named 'not_installed'"),
        ("def register", "from . import other\ndef register", "import other", "relative import"),
        ("def register", "raise SystemExit(3)\ndef register", "SystemExit", "3 (SystemExit)"),
        ("per_channel=True", "channels=True", "parts.value_rule", "unexpected keyword argument 'channels'"),
        ('"lion", lion', 'lion, "lion"', "parts.optimizer", "needs a name and then a function"),
        ('schedule("inverse_sqrt"', 'optimizer("lion"', "inverse_sqrt)", "'lion' is registered twice"),
        (".sigmoid()", ".sigmod()", "sigmod", "AttributeError"),
        ("def gated(context, memory, weight)", "def gated(context, memory)", "def gated", "takes 2 positional"),
        ("* memory\n", "* memory.mean(-2, keepdim=True)\n", "def gated", "each token and head separately"),
        ("* memory\n", "* memory.cumsum(1)\n", "def gated", "each token and head separately"),
        ("return context +", "context +", "def gated", "but returned NoneType"),
        ("per_channel=True", "per_channel=True, linear=True", "def gated", "is not linear"),
        ("1_000_003", "0.5", "def skipgram", "must return integers"),
        ("ngram[..., -1]", "ngram[..., -1].roll(-1, -1)", "def skipgram", "each position separately"),
        ("ngram[..., 0] * 1_000_003 + ngram[..., -1]", "ngram", "def skipgram", "the shape [2, 4, 2]"),
        ("return update", "return update / gradient.norm()", "def lion", "each element separately"),
        ("return context +", "context += 1\n    return context +", "def gated", "in place"),
        ("return update", "return gradient / gradient.abs().mean().clamp(min=1)", "def lion", "each element"),
        (
            "def lion(gradient, state):",
            "import torch\n@torch.no_grad()\ndef lion(grad, state):",
            "gradient.l",
            "NameError",
        ),
        ("return update", "return update / 0", "def lion", "not finite"),
        ('"lion", lion', '"lion", lion, whole_matrices=lambda x: x / x.norm()', "parts.optimizer", "each matrix"),
        ("return min(", "return -min(", "def inverse_sqrt", "for the arguments (1, 40, 400)"),
    ],
)
def test_a_faulty_plugin_is_named_with_its_line(tmp_path, old, new, line, cause):
    edit(plugin := write_example(tmp_path / "idea.py"), old, new)
    with pytest.raises(UserError) as refusal:
        tried(plugin, *ALL_PARTS)
    assert f"{plugin} failed at line {line_of(plugin, line)}: " in str(refusal.value)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("plugins", "override", "message"),
    [
        ("absent.py", "seed=1", "There is no plugin file absent.py"),
        ("absent.module", "seed=1", "neither a file whose name ends in .py nor an installed Python module"),
        ("a/idea", "seed=1", "neither a file"),
        ("empty.py", "seed=1", "has no function register(parts)"),
        ("huge.py", "seed=1", "over the limit of 1 MiB"),
        ("a/idea.py", "optimizer.name=lino", "optimizer.name 'lino' is not one of adamw, muon, lion."),
        ("[]", "optimizer.schedule=inverse_sqrt", "not one of cosine, wsd, and the config has no plugins"),
        ('["a/idea.py", "b/idea.py"]', "seed=1", "have the same name"),
        ('["a/idea.py", "second.py"]', "seed=1", "the value rule 'gated', which is in a/idea.py too"),
        ("b/idea.py", "seed=1", "the optimizer 'muon', which is built in too"),
    ],
)
def test_a_mistake_in_naming_plugins(tmp_path, monkeypatch, plugins, override, message):
    monkeypatch.chdir(tmp_path)
    for name in ("a/idea.py", "b/idea.py", "second.py"):
        write_example(tmp_path / name)
    edit(tmp_path / "b" / "idea.py", '"lion"', '"muon"')
    (tmp_path / "empty.py").touch()
    (tmp_path / "huge.py").write_text("#" * 2**21)
    with pytest.raises(UserError, match=re.escape(message)):
        tried(plugins, override)


def test_a_module_and_a_file_from_another_editor_give_the_same_parts(tmp_path, monkeypatch):
    plain = write_example(tmp_path / "labs_ideas" / "rules.py")
    (windows := tmp_path / "my idea-2.py").write_text(plain.read_text(), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert tried("labs_ideas.rules", *ALL_PARTS) == tried(windows, *ALL_PARTS) == tried(plain, *ALL_PARTS) != {}


def test_parts_may_choose_their_own_dtypes(tmp_path):
    edit(plugin := write_example(tmp_path / "idea.py"), "* memory\n", "* memory.float()\n")
    edit(plugin, "return context + 2 * (context * weight)", "return context.float() + 2 * (context * weight).float()")
    edit(plugin, "lerp_(gradient,", "lerp_(gradient.float(),")
    assert len(code_origin(load_config("ma_tiny", [f"plugins={plugin}", *ALL_PARTS]))) == 6


def test_submitting_tries_the_parts_first(tmp_path, cli):
    edit(plugin := write_example(tmp_path / "idea.py"), ".sigmoid()", ".sigmod()")
    settings = config_arguments("ma_tiny", [f"plugins={plugin}", *MODEL_PARTS])
    cli("submit", *settings, "--nodes", 1, "--dry-run").refused("sigmod")


def test_a_plugins_schedule_and_a_longer_budget(tmp_path):
    edit(plugin := write_example(tmp_path / "idea.py"), "return min(", "return 0.1 if step > total_steps / 2 else min(")
    config = load_config("ma_tiny", [f"plugins={plugin}", "optimizer.schedule=inverse_sqrt"])
    saved = CheckpointMetadata(TrainState(step=400, tokens=400 * config.tokens_per_step), config, {})
    longer = with_overrides(config, ["train.steps=600"])
    assert check_continuation(saved, longer, {}, False) == ["after step 400, the last step: 400 before, 600 after"]
    del LOADED.by_name["schedule", "inverse_sqrt"]
    assert check_continuation(saved, with_overrides(longer, ["optimizer.schedule=wsd"]), {}, True)


def test_each_order_of_a_plugins_index_has_its_own_block_of_rows(tmp_path):
    config = load_config("ma_tiny", [f"plugins={write_example(tmp_path / 'idea.py')}", *MODEL_PARTS])
    row_ids = config.model.architecture.table_sets[1].row_ids(torch.tensor([[[7, 5, 2], [0, -1, -1]]]))
    assert row_ids.tolist() == [[[7_000_026 % 53, 53 + 7_000_023 % 53], [52, 53 + 52]]]
