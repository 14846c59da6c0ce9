import os
import signal

import pytest

from pretrain.common.errors import UserError
from pretrain.common.files import write_text
from pretrain.common.json_files import read_json
from pretrain.common.ownership import published_folder


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": "[[[",\n"b": ' + "[" * 100 + "]" * 100 + "}", "a.json is nested more than 100 levels"),
        ('{\n\n"b": ' + "[" * 10**6, "a.json is nested"),
        ('{"a": "' + "1" * 5000 + '",\n"b": ' + "1" * 5000 + "}", "a.json has a number of over 300 digits"),
    ],
    ids=range(3),
)
def test_json_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_json(tmp_path / "a.json")


def test_what_a_kill_left_is_removed_by_the_next_write(tmp_path):
    (tmp_path / ".out [1].0123abcd.partial").mkdir()
    for name in (".a.0123abcd.partial", ".a.4567abcd.partial", ".a.mine.partial"):
        (tmp_path / name).touch()
    for name in (".a.0123abcd.partial", ".a.mine.partial"):
        os.utime(tmp_path / name, (0, 0))
    with published_folder(tmp_path / "out [1]"):
        write_text(tmp_path / "a", "")
    assert {path.name for path in tmp_path.iterdir()} == {"out [1]", "a", ".a.4567abcd.partial", ".a.mine.partial"}


def test_sigterm_keeps_the_earlier_folder_and_leaves_nothing_else(tmp_path):
    with published_folder(tmp_path / "out") as folder:
        (folder / "first").touch()
    with pytest.raises(UserError, match="out was not written"), published_folder(tmp_path / "out") as folder:
        (folder / "second").touch()
        signal.raise_signal(signal.SIGTERM)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "first"]
