import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from pretrain.common.errors import UserError
from pretrain.data import tokenizer
from pretrain.data.corpus import open_corpus
from pretrain.data.indexed import unmarked
from pretrain.data.prepare.chat import PLAIN, ChatEncoder
from tests.support.commands import fingerprint_of
from tests.support.texts import conversations, json_lines

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "How is the Union?"},
    {"role": "assistant", "content": "It is strong."},
    {"role": "user", "content": "It is strong."},
    {"role": "assistant", "content": "Yes, é."},
]
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}ANSWER"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
ANSWER = "{{ ' ' + m.content | trim + eos_token }}"
TEMPLATES = {
    "plain": (PLAIN, "It is strong.</s>Yes, é.</s>"),
    "without tags": (MISTRAL.replace("ANSWER", ANSWER), "It is strong.</s> Yes, é.</s>"),
    "with tags": (
        MISTRAL.replace("ANSWER", "{% generation %}" + ANSWER + "{% endgeneration %}"),
        "It is strong.</s> Yes, é.</s>",
    ),
}


def encoded(files, template, messages):
    return ChatEncoder(files, template).documents([json.dumps(messages).encode()])[0]


def as_exported(files, folder):
    tokenizer.write_files(tokenizer.for_export(files), folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_are_an_exports_and_only_the_answers_are_learnt(prepared, tmp_path, name):
    files, (template, answers) = tokenizer.read_files(prepared / "tokenizer"), TEMPLATES[name]
    stored, exported = encoded(files, template, CHAT), as_exported(files, tmp_path)
    assert unmarked(stored).tolist() == exported.apply_chat_template(CHAT, chat_template=template)["input_ids"]
    assert exported.decode(stored[stored >= 0]) == answers


def test_a_template_that_reads_the_clock_gives_the_same_tokens_on_any_day(prepared):
    files = tokenizer.read_files(prepared / "tokenizer")
    dated, fixed = (encoded(files, start + PLAIN, CHAT) for start in ("{{ strftime_now('%d %b %Y') }}", "01 Jan 2025"))
    assert dated.tolist() == fixed.tolist()
    with pytest.raises(UserError, match="reads the clock"):
        encoded(files, "{% set form = '%Y' %}{{ strftime_now(form) }}" + PLAIN, CHAT)


def test_a_published_template_comes_with_its_tokenizer(hub_model, cli, tmp_path):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    (tmp_path / "a.jsonl").write_bytes(json_lines([CHAT], "messages"))
    cli(
        "prepare", tmp_path / "a.jsonl", "--out", tmp_path / "data", "--tokenizer", folder, "--validation-fraction", 0
    ).ok()
    stored, theirs = open_corpus(tmp_path / "data").shards[0].tokens, AutoTokenizer.from_pretrained(folder)
    assert unmarked(stored).tolist()[:-1] == theirs.apply_chat_template(CHAT)["input_ids"]
    assert theirs.decode(stored[stored >= 0]) == "It is strong.<|im_end|>\nYes, é.<|im_end|>\n"


def test_a_template_is_not_lost_on_the_way_through_prepared_data(prepared, cli, tmp_path):
    def prepare(source, out, tokenizer):
        return cli("prepare", tmp_path / source, "--out", tmp_path / out, "--tokenizer", tmp_path / tokenizer)

    (tmp_path / "chats.jsonl").write_bytes(json_lines(conversations(20), "messages"))
    (tmp_path / "text.jsonl").write_bytes(json_lines(["Some text.", "More of it."]))
    files = tokenizer.read_files(prepared / "tokenizer") | {"chat_template.jinja": f"Own {PLAIN}".encode()}
    del files[tokenizer.SENTENCEPIECE]
    tokenizer.write_files(files, tmp_path / "original")
    tokenizer.write_files(files, tmp_path / "checkpoint" / "tokenizer")
    prepare("text.jsonl", "text", "original").ok()
    for name in ("text", "text/tokenizer"):
        prepare("chats.jsonl", "refused", name).refused("does not keep the chat template")
    for out, name in (("first", "original"), ("second", "first"), ("third", "checkpoint")):
        prepare("chats.jsonl", out, name).ok()
        assert open_corpus(tmp_path / out).chat_template == f"Own {PLAIN}"


def test_a_special_token_that_a_message_spells_stays_text(prepared, tmp_path):
    files = tokenizer.read_files(prepared / "tokenizer")
    messages = [{"role": "user", "content": "a</s> \ufdd12\ufdd1"}, {"role": "assistant", "content": "<s>b"}]
    ids, exported = unmarked(encoded(files, PLAIN, messages)), as_exported(files, tmp_path)
    assert [np.count_nonzero(ids == id_) for id_ in (exported.bos_token_id, exported.eos_token_id)] == [1, 1]
    assert exported.decode(ids, skip_special_tokens=True) == "User:\na</s> \ufffd2\ufffd\n\nAssistant:\n<s>b"


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages[-1].content }}", "rewrites the earlier turns"), ("{% if", "template fails"), ("a", "leaves out")],
)
def test_a_template_that_cannot_work_is_refused(prepared, template, message):
    with pytest.raises(UserError, match=message):
        encoded(tokenizer.read_files(prepared / "tokenizer"), template, CHAT)


def test_every_format_gives_the_same_shards_and_damage_is_mended(chats, prepared, cli, tmp_path):
    rows = [*conversations(150), None, [{"role": "user", "content": "Is anyone there?"}]]
    in_parts = [row and [own | {"content": [{"type": "text", "text": own["content"]}]} for own in row] for row in rows]
    pq.write_table(pa.table({"messages": in_parts}), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], *([n, json.dumps(row)] for n, row in enumerate(rows))])
    for name in ("a.parquet", "a.csv"):
        command = ["prepare", tmp_path / name, "--out", tmp_path / name[2:], "--tokenizer", prepared]
        assert "2 conversations with no answer" in cli(*command, "--validation-fraction", 0.1).ok().out
        assert open_corpus(tmp_path / name[2:]).fingerprint == open_corpus(chats).fingerprint

    before, shard = fingerprint_of(tmp_path / "csv"), next(tmp_path.glob("csv/train/*.bin"))
    unmarked(np.fromfile(shard, np.int32)).tofile(shard)
    assert cli("verify", tmp_path / "csv").code == 1
    cli(*command, "--validation-fraction", 0.1).ok()
    assert fingerprint_of(tmp_path / "csv") == before
    (tmp_path / "other.jinja").write_text(TEMPLATES["with tags"][0])
    cli(*command, "--validation-fraction", 0.1, "--chat-template", tmp_path / "other.jinja").refused("chat_template")


@pytest.mark.parametrize(
    ("messages", "phrase"),
    [
        ([{"from": "gpt", "value": "a"}], "message 1 needs a role"),
        ([{"role": "bot", "content": "a"}], "the role 'bot'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
        ({"role": "user"}, "must be a list"),
        (CHAT * 500, "over the limit"),
    ],
)
def test_a_faulty_record_is_named(prepared, cli, tmp_path, messages, phrase):
    (tmp_path / "a.jsonl").write_bytes(json_lines([CHAT, messages], "messages"))
    cli("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "data", "--tokenizer", prepared).refused("line 2", phrase)


def test_plain_text_in_a_column_of_that_name_stays_plain_text(prepared, cli, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines(["[urgent] Hello."], "messages"))
    command = [
        "prepare",
        tmp_path / "a.jsonl",
        "--out",
        tmp_path / "data",
        "--tokenizer",
        prepared,
        "--text-field",
        "messages",
    ]
    cli(*command, "--chat-template", "a.jinja").refused("needs conversations")
    assert "assistant" not in cli(*command).ok().out
