"""Corpora as people keep them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import UserError
from pretrain.config.schema import DataConfig
from pretrain.data.prepare import documents, records, sources
from tests.support.texts import json_lines, paragraphs, parquet

TEXTS = [*paragraphs(30), 'Crème, "brûlée";\n\tin two lines [{']
CLEAN = json_lines(TEXTS)
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CARD = "---\nconfigs:\n- config_name: {}\n  data_files:\n  - split: train\n    path: {}\n"


def table(delimiter=",", columns=("id", "text"), **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, delimiter=delimiter, extrasaction="ignore", **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue().encode()


def long_window(content):
    stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return stream.compress(content) + stream.flush()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(*paths, **settings):
    data = DataConfig(path="unused", source=[str(path) for path in paths], **settings)
    segments = [segment for file in sources.resolve(data).files for segment in documents.segments_of(file, 2**30)]
    return [text.decode() for segment in segments for text, _ in documents.read(segment, data) if text]


FORMS = {
    "array.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "a.csv": table(),
    "one column.csv": table(columns=["text"]),
    "excel.csv": b"\xef\xbb\xbfsep=;\r\n" + table(";") + b";\r\n\r\n",
    "quoted.csv.bz2": bz2.compress(table(quoting=csv.QUOTE_ALL)),
    "a.tsv": table("\t", lineterminator="\n"),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "two streams.jsonl.bz2": bz2.compress(CLEAN[:999]) + bz2.compress(CLEAN[999:]),
    "long.jsonl.zst": long_window(CLEAN),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_documents(tmp_path, name):
    assert read(write(tmp_path, {name: FORMS[name]}) / name) == TEXTS


@given(st.lists(st.text(min_size=1)), st.sampled_from([None, 0, 1]), st.booleans(), st.integers(1, 9))
def test_json_is_read_the_same_wherever_a_read_ends(texts, indent, as_array, size):
    rows = [{"n": -1.5e-7, "text": text, "more": [True, None]} for text in texts]
    text = json.dumps(rows, indent=indent) if as_array else "\n".join(json.dumps(row, indent=indent) for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "READ_CHARACTERS", size)
        assert [found for found, _ in records._JsonRecords(io.StringIO(text), "a").texts("text")] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps(ROWS).encode()[:-1], "line 1: the JSON array is cut off"),
        ("a.json", b'[\n{"text": "a"},\n{"text" "b"}\n]', "line 3: the JSON is invalid"),
        ("a.jsonl", CLEAN + b'{"text": "a", "b": ' + b"[" * 10**5, "line 32 is nested more than 100"),
        ("a.jsonl", CLEAN + b'{"text": "a", "b": ' + b"7" * 9000 + b"}", "line 32 has a number of over"),
        ("a.jsonl", CLEAN.decode().encode("utf-16-le"), "is not valid UTF-8"),
        ("a.jsonl", CLEAN.decode().encode("utf-16"), "is not valid UTF-8"),
        ("a.txt", "Plain words.\n".encode("utf-16-be"), "line 1 is not valid UTF-8"),
        ("a.csv", b'text\n"never closed\nmore\n', "line 2: the CSV is invalid"),
        ("a.csv", b'text\n"one\ntwo"\nthree, four\n', "line 4: .*2 cells and the header 1"),
        ("a.csv", b"id;body\n1;a\n", "Its fields are id, body"),
        ("a.jsonl.xz", lzma.compress(CLEAN)[:-30], "truncated"),
        ("a.jsonl.bz2", bz2.compress(CLEAN)[:-30], "truncated"),
        ("a.jsonl.zst", long_window(CLEAN)[:-30], "truncated"),
    ],
    ids=range(13),
)
def test_a_broken_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(write(tmp_path, {name: content}))


def test_a_saved_dataset_gives_its_training_split_and_no_cache(tmp_path, messages):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list([{"text": "held out"}])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "all", num_shards={"train": 3})
    datasets.load_from_disk(tmp_path / "all" / "train").map(lambda row: {"text": "mapped"})
    assert any(tmp_path.glob("all/train/cache-*.arrow"))
    assert read(tmp_path) == read(tmp_path / "all" / "train") == TEXTS
    assert "leaving out: test" in messages.text

    shard = next(tmp_path.glob("all/train/data-00001-*"))
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(UserError, match=f"{shard.name} is truncated"):
        read(tmp_path)


@pytest.mark.parametrize(
    "card",
    [
        CARD.format("default", "data/train-*") + "  - split: test\n    path: data/test-*\n---\n",
        "---\nlicense: mit\n---\n",
        "",
    ],
)
def test_a_copy_of_a_hub_dataset_gives_its_training_split(tmp_path, messages, card):
    files = {"data/train-00000-of-00001.parquet": parquet(TEXTS), "data/test-00000-of-00001.parquet": parquet(["no"])}
    assert read(write(tmp_path / "a [1]", files | {"README.md": card.encode()})) == TEXTS
    assert "leaving out: test" in messages.text


def test_several_subsets_need_a_choice_unless_only_one_was_copied(tmp_path):
    card = CARD.format("en", "en/*") + CARD.format("fr", "fr/*").removeprefix("---\nconfigs:\n") + "---\n"
    assert read(write(tmp_path, {"README.md": card.encode(), "en/a.jsonl": CLEAN})) == TEXTS
    with pytest.raises(UserError, match="Choose one with --subset: en, fr"):
        read(write(tmp_path, {"fr/a.jsonl": json_lines(["Salut"])}))
    assert read(tmp_path, subset="fr") == ["Salut"]


def test_a_file_that_is_reached_twice_is_read_once(tmp_path):
    write(tmp_path, {"2026/a.jsonl": CLEAN})
    (tmp_path / "current").symlink_to("2026")
    (tmp_path / "2026" / "up").symlink_to("..")
    (tmp_path / "hard.jsonl").hardlink_to(tmp_path / "2026" / "a.jsonl")
    assert read(tmp_path, tmp_path / "2026" / ".." / "hard.jsonl") == TEXTS


def test_what_is_left_out_of_a_folder_is_named(tmp_path, messages):
    files = {"train.jsonl": CLEAN, "train.jsonl.gz": gzip.compress(CLEAN), "test.txt": b"a", "about.csv": b"n,by\n1,me"}
    assert read(write(tmp_path, files)) == TEXTS
    for phrase in ("about.csv", "test.txt", "train.jsonl.gz"):
        assert phrase in messages.text


@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        (["train/a.txt"], ["test/a.txt", "Validation/b.txt"]),
        (["c4-train.00000.txt"], ["c4-validation.00000.txt"]),
        (["wiki.train.txt"], ["wiki.valid.txt", "wiki.test.txt"]),
        (["00.txt", "01.txt"], ["val.txt", "test-00000-of-00001.txt", "dev_set.txt"]),
        (["en/train.txt", "train/the-acid-test.txt"], ["en/dev.txt"]),
        (["training-data/news-train.txt", "other/a.txt"], ["training-data/news-test.txt"]),
        (["latest.txt", "testament.txt", "the-acid-test.txt"], []),
        (["test.txt", "validation.txt"], []),
    ],
)
def test_held_out_files_stay_out_of_training_unless_they_are_asked_for(tmp_path, kept, held_out):
    folder = write(tmp_path / "dev", {name: name.encode() for name in (*kept, *held_out)})

    def found(*names, all_files=False, **options):
        data = DataConfig(path="out", source=list(map(str, names)), all_files=all_files)
        return {str(file.path.relative_to(folder)) for file in sources.resolve(data, **options).files}

    assert found(folder) == found(folder / "**" / "*.txt") == found(*folder.rglob("*.txt")) == set(kept)
    assert found(folder, all_files=True) == found(folder, for_training=False) == {*kept, *held_out}
    assert [found(folder / name) for name in held_out] == [{name} for name in held_out]


def test_data_that_was_prepared_with_its_test_file_says_how_to_keep_it(cli, tmp_path, prepared):
    folder = write(tmp_path / "text", {"train.jsonl": CLEAN, "test.txt": b"A test."})
    command = ["prepare", folder, "--out", tmp_path / "data", "--tokenizer", prepared]
    cli(*command, "--all-files").ok()
    cli(*command).refused("add --all-files")
    cli(*command, "--all-files").ok()


def test_a_packed_file_is_a_copy_only_if_it_holds_the_same(tmp_path):
    assert (
        read(write(tmp_path / "1", {"a.jsonl.xz": lzma.compress(CLEAN), "a.jsonl.gz": gzip.compress(CLEAN)})) == TEXTS
    )
    other = gzip.compress(json_lines(["other"]))
    assert read(write(tmp_path / "2", {"a.jsonl": CLEAN, "a.jsonl.gz": other})) == [*TEXTS, "other"]
    with pytest.raises(UserError, match="cut or edited copy"):
        read(write(tmp_path / "3", {"a.jsonl": json_lines(TEXTS[:5]), "a.jsonl.gz": gzip.compress(CLEAN)}))


@pytest.mark.parametrize("rows", ['id\ttext\n1\t"Go on.\n2\tNo."\n3\tYes.\n', 'text\tid\n"Go on.\t1\nNo."\t2\n'])
def test_a_quote_in_a_tsv_does_not_swallow_rows(tmp_path, rows):
    with pytest.raises(UserError, match="line 2: a quote opens a cell that spans 2 lines"):
        read(write(tmp_path, {"a.tsv": rows.encode()}))
