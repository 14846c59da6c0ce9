"""Stop tokens, templates and generation settings survive training and export."""

import json
import shutil

import pytest
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from pretrain.data.tokenizer import fingerprint, read_files, tokenizer_files
from tests.support.commands import Job
from tests.support.models import edit_config

TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}<|end|>{% endfor %}"
CHAT = [{"role": "user", "content": "Hello"}]
SETTINGS = ["model.attention=standard", "model.vocab_size=404", "train.steps=4", "checkpoint.keep=1"]


@pytest.fixture(params=["in files", "in its settings"])
def chat_model(request, exports, tmp_path):
    """As other people publish one, with two tokens that the data's tokenizer lacks."""
    folder = shutil.copytree(exports(*SETTINGS[:2]), tmp_path / "chat")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|user|>", "<|end|>"], "pad_token": "<unk>"})
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["format_version"]
    if request.param == "in its settings":
        settings["chat_template"] = [{"name": name, "template": text} for name, text in tokenizer.chat_template.items()]
        (folder / "chat_template.jinja").unlink()
        shutil.rmtree(folder / "additional_chat_templates")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "provenance.json").unlink()
    edit_config(folder, eos_token_id=[2, 401], pad_token_id=0, tokenizer_size=None)
    GenerationConfig(eos_token_id=[401, 2], pad_token_id=0, do_sample=True, temperature=0.6).save_pretrained(folder)
    return folder


def test_a_chat_model_comes_through_whole(cli, chat_model, tmp_path, prepared):
    original = AutoTokenizer.from_pretrained(chat_model)
    job = Job(tmp_path, prepared, *SETTINGS, f"train.init_from={chat_model}")
    job.run("train.stop_at_step=2").ok()
    shutil.rmtree(chat_model)
    job.run().ok()
    job.run(f"run_dir={tmp_path / 'branch'}", f"train.branch_from={job.path}", "train.steps=5").ok()
    cli("export", tmp_path / "branch", "--out", tmp_path / "first").ok()
    cli("export", tmp_path / "first", "--out", tmp_path / "second").ok()
    for out in (tmp_path / "first", tmp_path / "second"):
        tokenizer, generation = AutoTokenizer.from_pretrained(out), GenerationConfig.from_pretrained(out)
        assert tokenizer.chat_template == original.chat_template
        assert tokenizer.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)
        assert (tokenizer.pad_token, set(tokenizer.all_special_tokens)) == ("<unk>", set(original.all_special_tokens))
        assert (generation.eos_token_id, generation.temperature, generation.pad_token_id) == ([401, 2], 0.6, 0)
        assert (AutoConfig.from_pretrained(out).eos_token_id, generation.suppress_tokens) == ([2, 401], [402, 403])


def test_the_exports_tokenizer_is_still_that_of_the_data(cli, chat_model, tmp_path, prepared):
    options = ["--tokenizer", chat_model, "--split-text", "paragraph", "--validation-fraction", 0.1]
    cli("prepare", prepared.parent / "text.txt", "--out", tmp_path / "data", *options).ok()
    job = Job(tmp_path, tmp_path / "data", *SETTINGS, f"train.init_from={chat_model}")
    job.run().ok()
    cli("export", job.path, "--out", tmp_path / "out").ok()
    assert fingerprint(tokenizer_files(str(tmp_path / "out"))) == fingerprint(
        read_files(tmp_path / "data" / "tokenizer")
    )
