import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, LlamaForCausalLM

from pretrain.checkpoint import store
from pretrain.checkpoint.reader import StateReader
from pretrain.common.errors import UserError
from pretrain.hf.export import folding
from pretrain.hf.export import writer as exporter
from pretrain.hf.folder.reader import ModelFolder
from pretrain.model.norm import rms_norm
from tests.support import reference
from tests.support.commands import Job, fingerprint_of, run
from tests.support.exported import IDS, WITHOUT_US
from tests.support.models import edit_config, load, random_export, relative_error
from tests.support.small import LLAMAS, VARIANTS


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_export_follows_the_equations(tmp_path, prepared, variant, fold):
    folder, arch, weights = random_export(tmp_path, prepared, *VARIANTS[variant], fold=fold, shard_bytes=60_000)
    model = load(folder)
    assert isinstance(model, LlamaForCausalLM) == (variant in LLAMAS)
    assert relative_error(model(IDS).logits[0], reference.logits(weights, arch, IDS[0])) < 1e-5
    keeps_norm = bool(arch.table_layers and arch.memory_norm and (arch.ngram_orders or not fold))
    assert any("m_norm" in name for name in model.state_dict()) == keeps_norm
    assert len(list(folder.glob("*.safetensors"))) > 1


def test_a_llama_export_ignores_the_tables_epsilon_and_has_a_format_version(cli, tmp_path, prepared):
    folder = random_export(tmp_path, prepared, "model.attention=standard", "model.memory_norm_eps=1e-6")[0]
    edit_config(folder, format_version=99)
    cli("generate", folder, "--prompt", "The").refused("Upgrade pretrain")


def test_a_tp2_run_exports_and_generates(cli, trained, tmp_path):
    cli("export", trained, "--out", tmp_path / "out", "--dtype", "bf16").ok()
    reader, name = StateReader(store.checkpoints_in(trained)[12]), "model.layers.1.attn.m_proj.weight"
    table, weight = reader.whole(f"weights/{name}"), reader.whole(f"weights/{name.replace('proj', 'norm')}")
    assert not torch.equal(table, reader.stored.whole(f"weights/{name}")), "some rows must be idle"
    folded_then_cast = rms_norm(table.view(401, 2, 8), weight, 1e-5).flatten(1).bfloat16()
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")[name], folded_then_cast)
    texts = {
        cli("generate", tmp_path / "out", "--prompt", "The", "--max-new-tokens", 8, *options).ok().out
        for options in ([], ["--tables", "host"], ["--tables", "mapped", "--cache", "recall"])
    }
    assert len(texts) == 1
    assert texts.pop().strip("\n")


def test_an_export_runs_without_this_package(tmp_path, prepared):
    folder, _, _ = random_export(tmp_path, prepared)
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    wanted = str(model.generate(**tokenizer("The state", return_tensors="pt"), max_new_tokens=5)[0].tolist())
    for source in (folder, tmp_path / "saved"):
        outcome = run(
            [sys.executable, "-c", WITHOUT_US, source], cwd=tmp_path, env={"HF_MODULES_CACHE": str(tmp_path / "code")}
        )
        assert outcome.ok().out.splitlines() == [wanted] * 2


@pytest.mark.parametrize(
    "imports",
    [
        "import pretrain; from transformers import AutoModelForCausalLM",
        "from transformers import AutoModelForCausalLM; import pretrain",
    ],
)
def test_importing_the_package_spares_the_remote_code(tmp_path, prepared, imports):
    folder, _, _ = random_export(tmp_path, prepared)
    for file in folder.glob("*.py"):
        file.unlink()
    code = f"{imports}; print(type(AutoModelForCausalLM.from_pretrained({str(folder)!r})).__module__)"
    assert run([sys.executable, "-c", code]).ok().out.startswith("pretrain.")


def test_the_authors_layout_is_folded(cli, tmp_path, prepared):
    settings = [
        "model.intermediate_size=256",
        "model.num_kv_heads=4",
        "model.gate=true",
        "model.qk_norm=true",
        "model.window=4",
    ]
    folder, arch, weights = random_export(tmp_path, prepared, *settings, fold=False)
    theirs = {"model_type": "memory", "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "num_kv_heads": None}
    theirs |= {"intermediate_size": None, "hidden_ratio": 4, "vocab_size": 401, "qk_norm": True, "use_gate": True}
    (folder / "config.json").write_text(json.dumps(theirs | {"window_size": 4, "rope_theta": 10000, "norm_eps": 1e-6}))
    cli("generate", folder, "--prompt", "a").refused("pretrain export")
    cli("export", folder, "--out", tmp_path / "ours").ok()
    assert ModelFolder(tmp_path / "ours").folded
    assert relative_error(load(tmp_path / "ours")(IDS).logits[0], reference.logits(weights, arch, IDS[0])) < 1e-5


def test_a_run_starts_from_an_unfolded_export(tmp_path, prepared):
    folder, _, weights = random_export(tmp_path, prepared, fold=False)
    job = Job(tmp_path / "job", prepared, f"train.init_from={folder}", "train.steps=1", "optimizer.lr=1e-30")
    job.run("model.vocab_size=402").refused("--set model.vocab_size=401")
    job.run("model.vocab_size=401", ranks=2).ok()
    state = job.state()
    assert all(torch.equal(state[f"weights/{name}"], values.float()) for name, values in weights.items())


def test_nothing_is_overwritten_unasked(cli, trained, tmp_path):
    cli("export", trained, "--out", tmp_path / "out").ok()
    before = fingerprint_of(tmp_path / "out")
    cli("export", trained, "--out", tmp_path / "out", "--unfolded").refused("--overwrite")
    cli("export", tmp_path / "out", "--out", tmp_path / "out", "--overwrite").refused("source itself")
    cli("export", tmp_path / "out", "--out", tmp_path / "other", "--unfolded").refused("cannot be undone")
    cli("export", trained, "--out", tmp_path, "--overwrite").refused("not an earlier export")
    cli("export", trained, "--out", trained, "--overwrite").refused("not an earlier export")
    assert fingerprint_of(tmp_path / "out") == before
    cli("export", trained, "--out", tmp_path / "out", "--unfolded", "--overwrite").ok()
    assert not ModelFolder(tmp_path / "out").folded


def test_a_wrong_fold_is_never_published(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "rms_norm", lambda x, weight, eps: rms_norm(x, weight, 1e-6))
    with pytest.raises(UserError, match=r"m_proj\.weight did not read back"):
        exporter.export(str(trained), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "not a model directory"),
        (shutil.rmtree, "no model directory"),
        (lambda folder: first_shard(folder).unlink(), "safetensors is missing"),
        (lambda folder: first_shard(folder).write_bytes(first_shard(folder).read_bytes()[:-9]), "truncated"),
        (lambda folder: save_file({}, first_shard(folder)), "lacks the tensor"),
        (lambda folder: edit_config(folder, format_version=99), "Upgrade pretrain"),
        (lambda folder: edit_config(folder, memory_mix="of_a_fork"), "of_a_fork"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer"),
    ],
)
def test_a_broken_model_folder(cli, tmp_path, prepared, harm, message):
    folder, _, _ = random_export(tmp_path, prepared, shard_bytes=60_000)
    harm(folder)
    cli("generate", folder, "--prompt", "a").refused(message)


def test_what_generate_refuses(cli, tmp_path, prepared, trained):
    standard, _, _ = random_export(tmp_path / "a", prepared, *VARIANTS["standard"])
    projected, _, _ = random_export(tmp_path / "b", prepared, *VARIANTS["projection_plus_memory"])
    cli("generate", standard, "--prompt", "").refused("prompt is empty")
    cli("generate", standard, "--prompt", "a", "--tables", "host").refused("has no tables")
    cli("generate", standard, "--prompt", "a", "--cache", "recall").refused("has no tables")
    cli("generate", projected, "--prompt", "a", "--cache", "recall").refused("need the hidden state")
    cli("generate", trained, "--prompt", "a").refused("pretrain export")


def test_tied_embeddings_are_stored_once_and_stay_tied(tmp_path, prepared):
    folder = random_export(tmp_path, prepared, "model.tie_embeddings=true")[0]
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    load(folder, tables="host").save_pretrained(tmp_path / "saved")
    model = load(tmp_path / "saved")
    assert model.lm_head.weight is model.model.embeddings.weight
    assert torch.equal(model(IDS).logits, load(folder)(IDS).logits)


def test_heads_that_do_not_divide_the_hidden_size_export(tmp_path, prepared):
    settings = ["model.attention=standard", "model.num_heads=6", "model.head_dim=4"]
    folder, arch, weights = random_export(tmp_path, prepared, *settings)
    assert relative_error(load(folder)(IDS).logits[0], reference.logits(weights, arch, IDS[0])) < 1e-5


def test_exporting_a_fine_tuned_model_keeps_what_was_added(cli, tmp_path, prepared):
    folder, scaled = random_export(tmp_path, prepared, fold=False)[0], {"rope_type": "linear", "factor": 2.0}
    model, tokenizer = load(folder, rope_parameters=scaled), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = "{{ messages[0].content }}<|end|>"
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=4)
    model.generation_config.repetition_penalty = 1.5
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "tuned")
    cli("export", tmp_path / "tuned", "--out", tmp_path / "out").ok()
    again, chat = load(tmp_path / "out"), [{"role": "user", "content": "hi"}]
    assert relative_error(again(IDS).logits, model(IDS).logits) < 1e-5
    assert again.generation_config.repetition_penalty == 1.5
    assert again.generation_config.suppress_tokens == [401, 402, 403]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat).input_ids[-1] == 400
    job = Job(tmp_path / "job", prepared, f"train.init_from={tmp_path / 'tuned'}", "model.vocab_size=404")
    job.run().refused("rope_parameters")
