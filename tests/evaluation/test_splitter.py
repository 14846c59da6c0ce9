"""NLTK's real downloader, reading an index of our own."""

import hashlib
import os
import re
import zipfile

import nltk
import pytest

from pretrain.common.errors import UserError
from pretrain.evaluation.splitter import fetch_splitter, find_splitter
from tests.support.commands import run


@pytest.fixture
def use_index(tmp_path, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "server"), str(tmp_path / "home" / "nltk_data")])
    previous = os.umask(0o002)
    yield lambda url: monkeypatch.setattr(nltk, "download", nltk.downloader.Downloader(url).download)
    os.umask(previous)


def serve(folder):
    folder.mkdir(0o755)
    with zipfile.ZipFile(folder / "punkt_tab.zip", "w") as archive:
        archive.writestr("punkt_tab/english/abbrev_types.txt", "mr")
    content = (folder / "punkt_tab.zip").read_bytes()
    (folder / "index.xml").write_text(
        f'<nltk_data><packages><package id="punkt_tab" subdir="tokenizers" url="{(folder / "punkt_tab.zip").as_uri()}" '
        f'size="{len(content)}" unzipped_size="2" unzip="1" checksum="{hashlib.md5(content).hexdigest()}" '
        f'sha256_checksum="{hashlib.sha256(content).hexdigest()}"/></packages><collections/></nltk_data>'
    )
    return (folder / "index.xml").as_uri()


def test_it_is_fetched_and_found_under_a_shared_umask(tmp_path, use_index, messages):
    use_index(serve(tmp_path / "server"))
    fetch_splitter(tmp_path / "eval")
    assert messages.text == ""
    nltk.data.path[:] = []
    find_splitter(tmp_path / "eval", None)


def test_a_failure_gives_nltks_reason_and_stops_nothing(tmp_path, use_index, messages):
    use_index((tmp_path / "server" / "missing.xml").as_uri())
    fetch_splitter(tmp_path / "eval")
    assert re.search("only `pretrain niah` needs. Its reason: .*missing.xml", messages.text)
    assert not any((tmp_path / "eval").iterdir())


def test_the_cure_for_a_copy_that_others_can_write_works(tmp_path, use_index):
    (tmp_path / "eval" / "nltk_data" / "tokenizers" / "punkt_tab").mkdir(parents=True)
    with pytest.raises(UserError, match="writable by, or owned by, another account") as refusal:
        find_splitter(tmp_path / "eval", None)
    run(["bash", "-c", str(refusal.value).splitlines()[-1]], env={"HOME": str(tmp_path / "home")}).ok()
    find_splitter(tmp_path / "eval", None)
