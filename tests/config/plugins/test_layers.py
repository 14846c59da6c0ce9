"""A plugin's mixer or feed-forward is planned, resumes, exports and generates, or is refused with the reason."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from pretrain.checkpoint.model_code import model_origin
from pretrain.checkpoint.plugin_code import plugin_code
from pretrain.common.errors import UserError
from pretrain.common.provenance import differences
from pretrain.config.layout import layout_for
from pretrain.config.plugins import use_plugins_of
from tests.support import layer_plugins, reference
from tests.support.commands import Job, run
from tests.support.exported import IDS, WITHOUT_US
from tests.support.layer_plugins import AWKWARD, EXAMPLES, FILES, PLUGIN, UNCACHED
from tests.support.models import generated, load, padded_prompts, random_export, relative_error
from tests.support.plugins import edit
from tests.support.small import small_config


@pytest.fixture(autouse=True)
def trust(monkeypatch):
    monkeypatch.setenv("PRETRAIN_TRUST_PLUGINS", "1")


def test_a_run_resumes_bit_for_bit_exports_and_is_reported(cli, tmp_path, prepared):
    whole, parts = (Job(tmp_path / name, prepared, "model.vocab_size=400", *EXAMPLES) for name in ("whole", "parts"))
    whole.run(ranks=2).ok()
    parts.run("train.stop_at_step=4", ranks=2).ok()
    parts.run(ranks=2).ok()
    parts.assert_same_as(whole)
    assert all(record["auxiliary_loss"] > 0 for record in whole.metrics())
    cli("export", whole.path, "--out", tmp_path / "export").ok()
    assert cli("generate", tmp_path / "export", "--prompt", "The", "--cache", "recall").ok().out.strip()

    parameters = sum(values.numel() for key, values in whole.state().items() if key.startswith("weights/"))
    assert json.loads(cli("plan", *whole.arguments(), "--gpus", 1, "--json").out)["parameters"]["total"] == parameters
    report = ["report", whole.path, "--out", tmp_path / "report"]
    run([sys.executable, "-m", "pretrain", *report], env={"PRETRAIN_TRUST_PLUGINS": "0"}).ok()
    assert f"{parameters:,}" in (tmp_path / "report" / "report.html").read_text(), "without running the plugin"


def test_an_export_computes_the_equations(tmp_path, prepared):
    folder, arch, weights = random_export(tmp_path, prepared, *EXAMPLES)
    auxiliary = []
    wanted = reference.logits(weights, arch, IDS[0], auxiliary_losses=auxiliary)
    model = load(folder)
    assert relative_error(model(IDS).logits[0], wanted) < 1e-5
    in_training, otherwise = (model.train(mode)(IDS, labels=IDS).loss.item() for mode in (True, False))
    assert in_training - otherwise == pytest.approx(sum(auxiliary)[:-1].mean().item(), rel=1e-3)


@pytest.mark.parametrize("settings", [EXAMPLES, AWKWARD, [*EXAMPLES, "model.mixer_layers=null"]], ids=range(3))
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_a_cache_and_left_padding_change_nothing(exports, settings, options):
    model = load(exports(*settings))
    found = generated(model, **options)
    wanted = generated(model, use_cache=False, num_beams=options.get("num_beams", 1))
    assert torch.equal(found[0], wanted[0])
    assert relative_error(found[1], wanted[1]) < 1e-4
    padded = padded_prompts()
    alone = model(padded["input_ids"][1:2, 4:]).logits[0, -1]
    assert relative_error(found[1][0, options.get("num_beams", 1)], alone) < 1e-4


def test_a_mixer_that_attends_gets_the_layers_mask_and_rotation(exports, tmp_path):
    shape = ["model.attention=standard", "model.window=4"]
    built_in = exports(*shape)
    twin = shutil.copytree(exports(*shape, PLUGIN, "model.mixer=attention"), tmp_path / "twin")
    weights = {
        name.replace(".attn.", ".attn.part."): x for name, x in load_file(built_in / "model.safetensors").items()
    }
    save_file(weights, twin / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(generated(load(twin)), generated(load(built_in)))


def test_an_export_runs_without_this_package(exports, tmp_path):
    folder = shutil.copytree(exports(*EXAMPLES), tmp_path / "export")
    outcome = run([sys.executable, "-c", WITHOUT_US, folder], cwd=tmp_path, env={"HF_HOME": str(tmp_path / "home")})
    texts = list(map(json.loads, outcome.ok().out.splitlines()))
    assert texts == 2 * load(folder).generate(torch.tensor([texts[0][:-5]]), max_new_tokens=5).tolist()


def test_a_mixer_without_a_cache_generates_and_refuses_one(exports):
    model = load(exports(*UNCACHED))
    assert model.generate(IDS, max_new_tokens=2)[0, IDS.shape[1]] == model(IDS).logits[0, -1].argmax()
    padded = padded_prompts()
    assert relative_error(model(**padded).logits[1, 4:], model(padded["input_ids"][1:2, 4:]).logits[0]) < 1e-5
    with pytest.raises(ValueError, match=r"'running_mean' needs the whole sequence"):
        model.generate(IDS, max_new_tokens=2, use_cache=True)
    with pytest.raises(ValueError, match=r"'running_mean' needs the whole sequence"):
        load(exports(*UNCACHED), recall=True)


def test_tensor_parallelism_and_paged_caches_are_refused(exports):
    with pytest.raises(UserError, match=r"parallel\.tensor 2 cannot split the plugin's part 'short_conv'. Set it to 1"):
        layout_for(small_config(*EXAMPLES, "parallel.tensor=2"), 2)
    model = load(exports(*EXAMPLES))
    for kernel in ("vllm", "paged|sdpa"):
        model.config._attn_implementation = kernel
        with pytest.raises(ValueError, match=r"'short_conv' runs as plain torch code"):
            model(IDS)


@pytest.mark.parametrize(
    ("example", "old", "new", "cause"),
    [
        (0, "values * input_gate", "values * input_gate.flip(1)", "neither later tokens nor other sequences"),
        (0, "values * input_gate", "values * input_gate.mean(0)", "neither later tokens nor other sequences"),
        (0, "values * input_gate", "values * input_gate.cumsum(1)", "it needs cached=False"),
        (
            0,
            "* input_gate",
            "* input_gate[:, torch.arange(x.shape[1]).where(torch.arange(x.shape[1]) < 32, -1)]",
            "later",
        ),
        (
            0,
            "        self.outward =",
            "        self.scale = torch.ones(1)\n        self.outward =",
            "scale would not be saved",
        ),
        (
            0,
            "        self.outward =",
            "        self.scale = nn.Buffer(torch.ones(()))\n        self.outward =",
            "scale must be",
        ),
        (1, "scores.float()", "(scores * scores.mean())", "auxiliary loss must depend on neither"),
        (0, "reach=TAPS - 1", "reach=1", "distances from 1 to its reach, 1"),
        (0, "values * input_gate", "nn.functional.dropout(values)", "no dropout"),
        (
            0,
            "nn.Parameter(torch.full((TAPS, shape.hidden_size), 1 / TAPS))",
            "torch.ones(TAPS, 1)",
            "`vectors` lists taps",
        ),
        (1, "self.router(x)", "self.router(x.cumsum(1))", "on no other token"),
        (1, ".square()\n", ".square().mean()\n", r"any auxiliary loss as \[batch, tokens\]"),
        (1, "        scores =", "        self.down.data[0, 0] = 0\n        scores =", "not change"),
    ],
)
def test_a_layer_whose_result_would_depend_on_the_layout_or_the_cache_is_refused(tmp_path, example, old, new, cause):
    start, found, end = (plugin := shutil.copy(FILES[example], tmp_path / "idea.py")).read_text().rpartition(old)
    assert found
    plugin.write_text(start + new + end)
    config = small_config(f"plugins={plugin}", ["model.mixer=short_conv", "model.feed_forward=soft_experts"][example])
    with pytest.raises(UserError, match=rf"idea\.py failed at line \d+: .*{cause}"):
        use_plugins_of(config)
        plugin_code(config)


def edited(tmp_path, source, old, new, *settings):
    edit(plugin := shutil.copy(source, tmp_path / "idea.py"), old, new)
    use_plugins_of(config := small_config(f"plugins={plugin}", *settings))
    return config


def test_a_mixer_that_crosses_padding_and_documents_is_refused(tmp_path):
    config = edited(tmp_path, layer_plugins.__file__, " & (back <= context.depth[..., None])", "", *UNCACHED[1:])
    with pytest.raises(UserError, match=r"start again where context\.depth is 0"):
        plugin_code(config)


def test_a_layer_is_identified_at_its_own_shape(tmp_path):
    def code(old, new):
        return model_origin(edited(tmp_path, FILES[1], old, new, "model.feed_forward=soft_experts").model.architecture)

    assert code("= 4, ", "= 22, ") != code("= 4, ", "= 11, ")
    assert not differences(code(".relu().square()", ".relu() ** 2"), code("1e-3", "0.001"))
    assert differences(code(".relu().square()", ".relu()"), code("1e-3", "0.001"))
