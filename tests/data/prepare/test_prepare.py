import gzip
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from pretrain.common.errors import UserError
from pretrain.data.corpus import MissingData, open_corpus
from pretrain.data.prepare import records
from pretrain.data.tokenizer import Encoder, tokenizer_files
from tests.support.commands import fingerprint_of, wait_for
from tests.support.texts import json_lines, paragraphs, parquet

TEXTS = [*paragraphs(200), "Crème brûlée\nin two lines\u2028</s>"]
CLEAN = json_lines(TEXTS)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def stored_documents(folder, split):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    shards = [IndexedDataset(str(file.with_suffix(""))) for file in sorted((folder / split).glob("*.idx"))]
    return [tuple(shard[index].tolist()) for shard in shards for index in range(len(shard))]


def test_megatron_reads_one_entry_a_document_and_duplicates_stay_on_one_side(make, tmp_path, prepared):
    manifest = make({"a.jsonl": CLEAN * 2}, shard_bytes=30_000)
    train, validation = (stored_documents(tmp_path / "out", split) for split in ("train", "validation"))
    wanted = [
        tuple(ids.tolist()) for ids in Encoder(tokenizer_files(str(prepared))).documents([t.encode() for t in TEXTS])
    ]
    assert sorted(train + validation) == sorted(wanted * 2)
    assert {(ids[0], ids[-1], ids.count(2)) for ids in train} == {(1, 2, 1)}
    assert 10 < len(validation) == manifest["validation"]["documents"] < 80
    assert not set(train) & set(validation)


FORMS = {
    "crlf.jsonl": CLEAN.replace(b"}\n", b"}\r\n"),
    "mark.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "blank lines.jsonl": b"\n" + CLEAN.replace(b"}\n", b"}\n \n"),
    "no final newline.jsonl": CLEAN.rstrip(),
    "extra.jsonl": CLEAN.replace(b'{"text"', b'{"id": [1], "text"'),
    "escaped.json": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode(),
    "dé jà [1]/UPPER.JSONL.GZ": gzip.compress(CLEAN),
    "a.jsonl.zst": zstd(CLEAN),
    "dé jà [1]/A.PARQUET": parquet(TEXTS, id=range(len(TEXTS))),
    "large.parquet": parquet(TEXTS, pa.large_string()),
}


@pytest.mark.parametrize("name", FORMS)
def test_any_form_gives_the_clean_files_tokens(make, name):
    assert make({name: FORMS[name]})["fingerprint"] == make({"clean.jsonl": CLEAN}, out="clean")["fingerprint"]


@pytest.mark.parametrize(("split", "joint"), [("line", "\r\n"), ("paragraph", "\r\n\r\n \r\n")])
def test_text_files(make, split, joint):
    found = make({"a.txt": joint.join(TEXTS[:50]).encode("utf-8-sig")}, split_text=split)
    assert found["fingerprint"] == make({"clean.jsonl": json_lines(TEXTS[:50])}, out="clean")["fingerprint"]


def test_a_folder_laid_out_as_fineweb(make, tmp_path):
    card = "---\nconfigs:\n- config_name: sample-10BT\n  data_files:\n  - split: train\n    path: sample/10BT/*\n---\n"
    files = {
        "fineweb/README.md": card.encode(),
        "fineweb/sample/10BT/000_00000.parquet": parquet(TEXTS[:90], pa.string()),
        "fineweb/sample/10BT/001_00000.parquet": parquet(TEXTS[90:], pa.large_string()),
        "fineweb/sample/100BT/000_00000.parquet": parquet(["not this one"]),
    }
    found = make(files, source=[str(tmp_path / "fineweb")], subset="sample-10BT")
    assert found["fingerprint"] == make({"clean.jsonl": CLEAN}, out="clean")["fingerprint"]
    assert found["fingerprint"] == make({}, source=[str(tmp_path / "**/10BT/*.parquet")], out="glob")["fingerprint"]


def test_real_fineweb_and_c4_rows(make, shared):
    sources = [str(shared / "pretrain" / name) for name in ("fineweb", "c4")]
    manifest = make({}, source=sources, tokenizer=str(shared / "tokenizer" / "mistral-v1-32000.model"))
    assert manifest["train"]["documents"] + manifest["validation"]["documents"] == 220
    assert "c4-validation.parquet" not in manifest["settings"]["files"]


def test_the_bytes_depend_on_neither_workers_nor_parts(make, tmp_path):
    files = {"a.parquet": parquet(TEXTS), "b.jsonl": CLEAN, "c.jsonl.gz": gzip.compress(CLEAN)}
    assert len(make(files, out="one", workers=1, shard_bytes=20_000)["train"]["shards"]) > 10
    make({}, source=[str(tmp_path / name) for name in files], out="five", workers=5, shard_bytes=20_000)
    for part in ((3, 3), (1, 3), (2, 3)):
        assert (
            make({}, source=[str(tmp_path / name) for name in files], out="parts", part=part, shard_bytes=20_000)
            is None
        )
    with pytest.raises(MissingData, match="only partly prepared"):
        open_corpus(tmp_path / "parts")
    times = {file: file.stat().st_mtime_ns for file in tmp_path.glob("parts/train/*")}
    make({}, source=[str(tmp_path / name) for name in files], out="parts", shard_bytes=20_000)
    assert times == {file: file.stat().st_mtime_ns for file in tmp_path.glob("parts/train/*")}
    assert fingerprint_of(tmp_path / "one") == fingerprint_of(tmp_path / "five") == fingerprint_of(tmp_path / "parts")


def test_a_killed_run_goes_on_without_redoing_finished_shards(make, tmp_path, prepared):
    make({"a.jsonl": CLEAN * 60}, out="calm", shard_bytes=50_000)
    data = {
        "path": str(tmp_path / "out"),
        "source": [str(tmp_path / "a.jsonl")],
        "tokenizer": str(prepared),
        "validation_fraction": 0.1,
    }
    code = f"from pretrain.data.prepare.pipeline import *; prepare(DataConfig(**{data}), workers=1, shard_bytes=50_000)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        wait_for((tmp_path / "out" / "unfinished" / "00000-00003.json").exists, pause=0.001)
        process.kill()
    with pytest.raises(MissingData):
        open_corpus(tmp_path / "out")
    written = (tmp_path / "out" / "train" / "00000-00002.bin").stat().st_mtime_ns
    make({}, source=data["source"], shard_bytes=50_000)
    assert (tmp_path / "out" / "train" / "00000-00002.bin").stat().st_mtime_ns == written
    assert fingerprint_of(tmp_path / "out") == fingerprint_of(tmp_path / "calm")


def test_half_a_surrogate_pair_becomes_the_replacement_character(make):
    cut = make({"a.jsonl": CLEAN + b'{"text": "cut \\ud83d, whole \\ud83d\\ude00"}'}, out="cut")
    assert cut["fingerprint"] == make({"a.jsonl": CLEAN + json_lines(["cut \ufffd, whole 😀"])})["fingerprint"]


def test_an_output_folder_inside_the_source_is_no_source(make, tmp_path):
    settings = {"out": "corpus/tokens", "source": [str(tmp_path / "corpus")]}
    assert make({"corpus/a.jsonl": CLEAN}, part=(1, 2), **settings) is None
    assert make({}, **settings) == make({}, **settings) == make({"a.jsonl": CLEAN})


def test_empty_and_null_texts_are_counted(make):
    assert (
        make({"a.jsonl": json_lines(["", None, " \n", "a"]), "b.parquet": parquet([None, "", "b"])})["skipped_empty"]
        == 5
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", CLEAN + b'{"text": "cut', r"a\.jsonl, line 202: the JSON is invalid"),
        ("a.jsonl", CLEAN + b'{"text": "\xe9"}\n', r'a\.jsonl is not valid UTF-8 text, at .*"text": "\\xe9'),
        ("a.jsonl.gz", gzip.compress(CLEAN * 30)[:-40], r"a\.jsonl\.gz is truncated"),
        (
            "a.jsonl.zst",
            zstd(CLEAN + CLEAN.upper().replace(b"TEXT", b"text").replace(b"\\N", b""))[:-40],
            r"a\.jsonl\.zst is truncated",
        ),
    ],
    ids=["json", "utf8", "gz", "zst"],
)
def test_a_broken_file_is_named_and_finished_shards_are_kept(make, tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        make({"0.jsonl": CLEAN, name: content}, shard_bytes=20_000)
    assert (tmp_path / "out" / "train" / "00000-00001.bin").exists()
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_a_mended_file_gives_what_a_sound_one_would(make, tmp_path):
    with pytest.raises(UserError):
        make({"a.jsonl": CLEAN * 2 + b"{"}, shard_bytes=20_000)
    for out in ("out", "fresh"):
        make({"a.jsonl": json_lines(TEXTS[:60] + TEXTS[70:])}, out=out, shard_bytes=20_000)
    assert fingerprint_of(tmp_path / "out") == fingerprint_of(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"url": 1, "body": "x"}\n', "Its fields are url, body"),
        ("a.parquet", parquet([1, 2]), "holds int"),
        ("a.parquet", parquet([b"a", b"\xe9"]), "is not valid UTF-8"),
        ("a.parquet", parquet(TEXTS)[:-100], "truncated"),
        ("a.json", b'["x"]', "not a JSON object"),
        ("a.xlsx", b"text\nx", "no supported files"),
        ("a.jsonl", json_lines([""]), "no text"),
        ("a.txt", b"a" * (records.MAX_DOCUMENT_BYTES + 1), "limit of 32 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_source_leaves_the_folder_free(make, name, content, message):
    with pytest.raises(UserError, match=message):
        make({name: content})
    assert make({"good.jsonl": json_lines(TEXTS, "body")}, text_field="body")["train"]["documents"]


def test_a_folder_is_never_mixed_into(make, tmp_path):
    manifest = make({"a.jsonl": CLEAN})
    before = fingerprint_of(tmp_path / "out")
    assert make({"a.jsonl": CLEAN}) == manifest
    with pytest.raises(UserError, match=r"validation_fraction: 0\.1 before, 0\.2 now"):
        make({"a.jsonl": CLEAN}, validation_fraction=0.2)
    with pytest.raises(UserError, match="different text"):
        make({"a.jsonl": CLEAN * 2})
    assert fingerprint_of(tmp_path / "out") == before
    with pytest.raises(UserError, match="did not write"):
        make({"mine/notes.txt": b"precious"}, out="mine")


def test_ids_above_65535_are_stored_whole(make, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    wide = Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)} | {"</s>": 70_000}, unk_token="w0"))
    wide.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wide.save(str(tmp_path / "tokenizer.json"))
    make({"a.txt": b"w69999 w5"}, tokenizer=str(tmp_path / "tokenizer.json"), validation_fraction=0.0)
    assert stored_documents(tmp_path / "out", "train") == [(69_999, 5, 70_000)]
    assert open_corpus(tmp_path / "out").train.spans[0].shard.tokens.dtype == np.int32


def test_the_command(cli, tmp_path, prepared):
    (tmp_path / "a.jsonl").write_bytes(CLEAN + b'{"text": null}')
    summary = cli("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "out", "--train-tokenizer", 400).ok().out
    assert "vocabulary size 400" in summary
    assert "1 empty or null" in summary
    shutil.rmtree(tmp_path / "out")
    cli(
        "prepare", "--config", "ma_2048_20B", tmp_path / "a.jsonl", "--out", tmp_path / "out", "--tokenizer", prepared
    ).ok()
    cli("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "b").refused("--tokenizer")
    cli("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "b", "--train-tokenizer", 99_999).refused("at most")
    cli("prepare", tmp_path / "nothing.jsonl", "--out", tmp_path / "b", "--tokenizer", prepared).refused("No file")
    cli("prepare", "--config", "ma_tiny", "--part", "0/4").refused("between 1 and N")
