"""Prepared data that has changed is never trained on, and `prepare` makes it again."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from pretrain.common.errors import UserError
from pretrain.config.layout import layout_for
from pretrain.data import corpus, made_sums, run_data
from pretrain.data.corpus import MissingData, damage, open_corpus
from pretrain.data.phases import PhasedData
from pretrain.data.tokenizer import Encoder, tokenizer_files, write_files
from tests.support.commands import Job, fingerprint_of
from tests.support.small import small_config, write_megatron
from tests.support.texts import json_lines, paragraphs

TEXTS = paragraphs(120)


@pytest.fixture
def prepare(cli, tmp_path, prepared):
    def prepare(name="data", texts=TEXTS, *options):
        (tmp_path / f"{name}.jsonl").write_bytes(json_lines(texts))
        options = ["--out", tmp_path / name, "--tokenizer", prepared, "--validation-fraction", 0.1, *options]
        return cli("prepare", tmp_path / f"{name}.jsonl", *options)

    prepare().ok()
    return prepare


def opened(folder, *overrides):
    return PhasedData(small_config(f"data.path={folder}", "model.vocab_size=400", *overrides))


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def swap_blocks(path):
    content = path.read_bytes()
    path.write_bytes(content[4096:8192] + content[:4096] + content[8192:])


SHARD = "train/00000-00000"
DAMAGE = {
    "zeros": (f"{SHARD}.bin", lambda path: path.write_bytes(bytes(path.stat().st_size))),
    "one bit": (f"{SHARD}.bin", lambda path: flip(path, 9000)),
    "moved blocks": (f"{SHARD}.bin", swap_blocks),
    "deleted": ("validation/00000-00000.bin", lambda path: path.unlink()),
    "index": (f"{SHARD}.idx", lambda path: flip(path, 900)),
    "tokenizer": ("tokenizer/tokenizer.json", lambda path: path.write_text(path.read_text().replace("▁the", "▁eht"))),
}


@pytest.mark.parametrize("with_sums", [True, False], ids=["today's", "version 1"])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_refused_and_prepare_mends_it(prepare, tmp_path, kind, with_sums):
    folder, (name, harm) = tmp_path / "data", DAMAGE[kind]
    sound = fingerprint_of(folder)
    for sums in [] if with_sums else list(folder.glob("*/*.sums")):
        sums.unlink()
    harm(folder / name)
    with pytest.raises(UserError, match=f"{name.removesuffix('/tokenizer.json')}.*pretrain prepare"):
        opened(folder, "validation.test_split=true").verify()
        open_corpus(folder).train.document_starts(0, 100)
    assert "damaged" in prepare().ok().err
    assert fingerprint_of(folder) == sound


def test_damage_between_the_samples_is_found_by_the_batch_that_reads_it(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SAMPLED_BLOCKS", 2)
    flip(tmp_path / "data" / f"{SHARD}.bin", 9000)
    data = opened(tmp_path / "data")
    data.verify()
    with pytest.raises(UserError, match="from byte 8,192"):
        for position in range(0, data.first.train.sizes[0], 7):
            data.first.train.batch(position, 7, layout_for(small_config(), 1), 0)


def test_a_shard_that_was_copied_with_its_checksums_from_other_data(prepare, tmp_path):
    prepare("reversed", TEXTS[::-1]).ok()
    shutil.copytree(tmp_path / "reversed" / "train", tmp_path / "data" / "train", dirs_exist_ok=True)
    with pytest.raises(UserError, match="has changed since it was prepared"):
        opened(tmp_path / "data").verify()


def test_large_data_without_block_checksums_gets_them(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(run_data, "ALWAYS_SCANNED_TOKENS", 100)
    (tmp_path / "data" / f"{SHARD}.sums").unlink()
    opened(tmp_path / "data").verify()
    flip(tmp_path / "data" / f"{SHARD}.bin", 9000)
    with pytest.raises(UserError, match="has changed since it was prepared"):
        opened(tmp_path / "data").verify()


def test_every_token_of_another_tools_files_is_under_a_checksum_that_is_made_once(tmp_path, monkeypatch):
    write_megatron(tmp_path / "data" / "a", [np.arange(1000) % 300] * 300)
    (tmp_path / "data" / "a.sums").unlink()
    job = Job(tmp_path, tmp_path / "data", "data.validation_fraction=0.1")
    job.run("train.stop_at_step=2").ok()
    before = fingerprint_of(tmp_path / "data")
    with monkeypatch.context() as patch:
        patch.setattr(made_sums, "block_sums", None)
        running = opened(tmp_path / "data", "data.validation_fraction=0.1")
        running.verify()
    assert sorted(before) == ["a.bin", "a.idx"]

    flip(tmp_path / "data" / "a.bin", 4000)  # between the first two samples
    assert opened(tmp_path / "data", "data.validation_fraction=0.1").first.fingerprint == running.first.fingerprint
    job.run().refused("data checksum")
    with pytest.raises(UserError, match="has changed"):
        running.corpora[0].shards[0].read(1990, 2010)
    flip(tmp_path / "data" / "a.bin", 4000)
    job.run().ok()


def test_a_merge_does_not_trust_a_parts_files(prepare, tmp_path):
    prepare("parts", TEXTS, "--part", "1/1").ok()
    flip(tmp_path / "parts" / f"{SHARD}.bin", 5)
    assert prepare("parts", TEXTS).ok() and not damage(tmp_path / "parts")


def test_a_megatron_file_that_is_too_long_is_called_so(tmp_path):
    write_megatron(tmp_path / "a", [np.arange(9)])
    with (tmp_path / "a.bin").open("ab") as file:
        file.write(b"more")
    with pytest.raises(UserError, match="too long"):
        open_corpus(tmp_path)


@pytest.mark.parametrize("names", [["data", "b"], ["a", "b"]])
def test_the_hint_for_a_blends_missing_folders_works(cli, prepare, tmp_path, names):
    blend = f"data.blend={json.dumps([{'path': str(tmp_path / name), 'weight': 1} for name in names])}"
    config = small_config(blend, "model.vocab_size=400", "validation.every_steps=0")
    with pytest.raises(MissingData) as refusal:
        PhasedData(config)
    for number, line in enumerate(str(refusal.value).splitlines()[1:]):
        (tmp_path / "more.jsonl").write_bytes(json_lines(TEXTS[number::2]))
        cli(*line.replace("SOURCE...", str(tmp_path / "more.jsonl")).split()[1:]).ok()
    assert len(PhasedData(config).first.corpora) == 2


def test_bpe_dropout_is_dropped_also_from_a_tokenizer_that_was_stored_with_it(tmp_path):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=300, special_tokens=["</s>"]))
    wanted = [*tokenizer.encode(TEXTS[0]).ids, 0]
    tokenizer.model.dropout = 0.5
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    files = tokenizer_files(str(tmp_path / "tokenizer.json"))
    stored = files["tokenizer.json"].replace(b'"dropout":null', b'"dropout":0.5')
    assert stored != files["tokenizer.json"]
    write_files(files | {"tokenizer.json": stored}, tmp_path / "stored")
    assert tokenizer_files(str(tmp_path / "stored")) == files
    assert Encoder(files).documents([TEXTS[0].encode()])[0].tolist() == wanted


def test_a_token_added_to_a_prepared_tokenizer_is_used(prepared, tmp_path):
    shutil.copytree(prepared / "tokenizer", tmp_path / "edited")
    tokenizer = Tokenizer.from_file(str(tmp_path / "edited" / "tokenizer.json"))
    tokenizer.add_tokens(["zyzzyva"])
    tokenizer.save(str(tmp_path / "edited" / "tokenizer.json"))
    assert 400 in Encoder(tokenizer_files(str(tmp_path / "edited"))).documents([b"a zyzzyva"])[0]
